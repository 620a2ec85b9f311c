// The dataset page. The filters and the two selected runs are kept in the URL, so that they
// persist across pagination and history navigation.

const filterForm = document.getElementById("run-filters");
const selectionForm = document.getElementById("run-selection");

function addSelectionToUrl(href) {
  const url = new URL(href);
  for (const [name, run] of new FormData(selectionForm)) url.searchParams.set(name, run);
  return url;
}

function updateSelection() {
  const { baseline, run } = Object.fromEntries(new FormData(selectionForm));
  const shortenId = (id) => id?.slice(0, 8) ?? "…";
  selectionForm.elements.summary.value = baseline || run ? `${shortenId(run)} against ${shortenId(baseline)}` : "Select two runs";
  for (const link of document.querySelectorAll("[data-preserve-selection]")) link.href = addSelectionToUrl(link.href);
  history.replaceState(null, "", addSelectionToUrl(location.href));
}

function applyFilters({ target }) {
  const filters = new URLSearchParams(new FormData(filterForm));
  if (target.name === "series") {
    // A different series has different branches, and may have different metrics.
    filters.delete("branch");
    if (!["map", "ap50", "ap75"].includes(filters.get("sort"))) filters.delete("sort");
  }
  location.assign(addSelectionToUrl(`${filterForm.action}?${filters}`));
}

if (filterForm) {
  filterForm.addEventListener("change", applyFilters);
  selectionForm.addEventListener("change", updateSelection);
  addEventListener("pageshow", () => {
    filterForm.reset();
    updateSelection();
  });
}
