// The upload form. The result is cleared whenever the inputs that produced it change.

import { clearFragment, loadFragment, showError } from "./fragments.js";
import { applyFix, revertFixes, getActiveFields, clearOption, clearAllOptions } from "./options.js";
import { fromDroppedItem, fromFile, fromFiles, fromSelectedDirectory, fromUrl, scorePredictionLikelihood, verifyFileUnchanged } from "./sources.js";

const form = document.getElementById("upload");
const result = document.getElementById("result");
const title = document.getElementById("result-title");
const dropZones = [...form.querySelectorAll(".drop-zone")];
const selectedSources = { ground_truth: null, predictions: null };

const hasBothSources = () => Boolean(selectedSources.ground_truth && selectedSources.predictions);

function clearResult() {
  clearFragment(result);
  title.textContent = "";
}

function setSources(sources) {
  Object.assign(selectedSources, sources);
  for (const zone of dropZones) zone.querySelector("output").value = selectedSources[zone.dataset.role]?.name ?? "";
  form.querySelector("[data-swap]").hidden = !hasBothSources();
  revertFixes();
  clearResult();
}

/** Assign two `sources` to both inputs. Assign one to `role`, or to its inferred role if unset. */
async function assignSources(sources, role) {
  if (sources.length === 1 && role) return setSources({ [role]: sources[0] });
  const [firstScore, secondScore] = await Promise.all(sources.map(scorePredictionLikelihood));
  if (sources.length === 1) return setSources({ [firstScore > 0 ? "predictions" : "ground_truth"]: sources[0] });
  const [ground_truth, predictions] = firstScore > secondScore ? sources.toReversed() : sources;
  setSources({ ground_truth, predictions });
}

async function buildRequest() {
  const sources = Object.entries(selectedSources);
  const body = new FormData();
  for (const field of getActiveFields()) body.set(field.name, field.files ? await verifyFileUnchanged(field.files[0]) : field.value);
  for (const [role, source] of sources) body.set(role, await source.read());
  return { method: "POST", body };
}

function submitEvaluation() {
  if (!hasBothSources()) return showError(result, `Select the ${selectedSources.ground_truth ? "predictions" : "ground truth"} first.`);
  title.textContent = `${selectedSources.predictions.name} against ${selectedSources.ground_truth.name}`;
  loadFragment(result, form.action, buildRequest());
}

function evaluateExample() {
  const makeExampleSource = (name) => fromUrl(`example/${name}`, new URL(`example/${name}`, import.meta.url));
  setSources({ ground_truth: makeExampleSource("gt.json"), predictions: makeExampleSource("predictions.json") });
  clearAllOptions();
  submitEvaluation();
}

function handleFileSelection(input, role) {
  const files = [...input.files];
  input.value = ""; // otherwise selecting the same file again fires no change event
  if (!files.length) return;
  if (input.webkitdirectory) assignSources([fromSelectedDirectory(files)], role);
  else assignSources(files.length > 2 ? [fromFiles(files)] : files.map(fromFile), role);
}

function handleDrop({ items, files }, role) {
  if (!files.length) return;
  const dropped = [...items].filter(({ kind }) => kind === "file");
  if (dropped.length <= 2) assignSources(dropped.map(fromDroppedItem), role);
  else if (dropped.some((item) => item.webkitGetAsEntry()?.isDirectory)) showError(result, "More than two items were dropped, including a directory. Drop their parent directory instead.");
  else assignSources([fromFiles([...files])], role);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  submitEvaluation();
});
form.addEventListener("input", ({ target }) => target.matches("[data-option]") && clearResult());
for (const zone of dropZones) zone.addEventListener("change", ({ target }) => handleFileSelection(target, zone.dataset.role));

for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (event.target.matches("[data-option]")) return; // an option's input handles its own drop events
    event.preventDefault();
    const hoveredZone = event.target.closest(".drop-zone");
    for (const zone of dropZones) zone.classList.toggle("drag-over", type === "dragover" && zone === hoveredZone);
    if (type === "drop") handleDrop(event.dataTransfer, hoveredZone?.dataset.role);
  });
}

document.addEventListener("click", ({ target }) => {
  const action = target.closest("button")?.dataset ?? {};
  if ("fileInput" in action) document.getElementById(action.fileInput).click();
  if ("example" in action) evaluateExample();
  if ("swap" in action) setSources({ ground_truth: selectedSources.predictions, predictions: selectedSources.ground_truth });
  if ("fix" in action) {
    applyFix(JSON.parse(action.fix));
    submitEvaluation();
  }
  if ("clearOption" in action) {
    clearOption(action.clearOption);
    if (title.textContent) submitEvaluation();
  }
});
