// Binds the left and right arrow keys to the page's rel=prev and rel=next links.

const LINK_SELECTORS = { ArrowLeft: "a[rel=prev]", ArrowRight: "a[rel=next]" };

export function isShortcut(event) {
  const isModified = event.altKey || event.ctrlKey || event.metaKey;
  return !isModified && !event.target.matches("input, select");
}

document.addEventListener("keydown", (event) => {
  if (event.key in LINK_SELECTORS && isShortcut(event)) document.querySelector(LINK_SELECTORS[event.key])?.click();
});
