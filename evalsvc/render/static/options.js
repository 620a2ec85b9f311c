// The upload form's options. The inputs hold all state, and each non-empty one is shown as a chip.

const form = document.getElementById("upload");
const chips = document.getElementById("active-options");
const fields = [...form.querySelectorAll("[data-option]")];
const valuesBeforeFix = new Map(); // field set by a fix -> its previous value

export const getActiveFields = () => fields.filter((field) => field.value.trim());

export function applyFix(fix) {
  for (const [name, value] of Object.entries(fix)) {
    const field = form.elements[name];
    if (!valuesBeforeFix.has(field)) valuesBeforeFix.set(field, field.value);
    field.value = typeof value === "string" ? value : JSON.stringify(value);
  }
  renderChips();
}

/** Restore the fields that fixes set, because a fix applies only to the files it was suggested for. */
export function revertFixes() {
  for (const [field, previousValue] of valuesBeforeFix) field.value = previousValue;
  valuesBeforeFix.clear();
  renderChips();
}

export function clearOption(name) {
  const field = form.elements[name];
  field.value = "";
  valuesBeforeFix.delete(field);
  renderChips();
}

export function clearAllOptions() {
  for (const field of getActiveFields()) clearOption(field.name);
}

function createChip(field) {
  const text = `${field.name}=${field.files?.[0].name ?? field.value}`;
  const button = Object.assign(document.createElement("button"), { type: "button", ariaLabel: `Remove ${text}` });
  button.dataset.clearOption = field.name;
  button.append(Object.assign(document.createElement("code"), { textContent: text }));
  return button;
}

function renderChips() {
  const activeFields = getActiveFields();
  chips.replaceChildren(chips.firstChild, ...activeFields.map(createChip));
  chips.hidden = !activeFields.length;
}

form.addEventListener("input", ({ target }) => {
  valuesBeforeFix.delete(target);
  renderChips();
});
addEventListener("pageshow", renderChips);
