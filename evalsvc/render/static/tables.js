// Sorts tables by column. The standalone report inlines this module, so it must have no imports.

function sortByColumn(header) {
  const sign = header.ariaSort === "descending" ? 1 : -1;
  for (const other of header.parentNode.children) other.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";

  const getText = (row) => row.cells[header.cellIndex].textContent;
  const getValue = (row) => parseFloat(getText(row).replaceAll(",", ""));
  const compareText = (a, b) => sign * getText(a).localeCompare(getText(b));
  // Undefined values sort last in both directions.
  const compareValues = (a, b) => Number.isNaN(getValue(a)) - Number.isNaN(getValue(b)) || sign * (getValue(a) - getValue(b)) || 0;
  const body = header.closest("table").tBodies[0];
  body.append(...[...body.rows].sort(header.cellIndex ? compareValues : compareText));
}

document.addEventListener("click", ({ target }) => {
  if (target.matches("[data-sortable]")) sortByColumn(target.parentNode);
});
