// Selected or dropped inputs. A source has a `name`, and `read()` returns its current content.

import { UserError } from "./fragments.js";
import { createTar } from "./tar.js";

const GROUND_TRUTH_NAME_PATTERN = /(^|[^a-z])gt([^a-z]|$)|truth|annot|instances|label/i;
const PREDICTIONS_NAME_PATTERN = /pred|result|detect|output/i;
const SCORE_FIELD_PATTERN = /["\n,](scores?|conf|confidence)["\r\n,]/i;

const isHidden = (path) => /(^|\/)\./.test(path); // dotfiles such as .env are never uploaded

function throwFileChanged(name) {
  throw new UserError(`${name} has been changed or moved since it was selected. Select it again.`);
}

async function countBytes(file) {
  const reader = file.stream().getReader();
  let byteCount = 0;
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) byteCount += chunk.value.length;
  return byteCount;
}

/** Return `file`, or throw if it was rewritten: Chromium cannot read it, and Firefox sends it with its old size. */
export async function verifyFileUnchanged(file) {
  const { name, size } = file;
  const byteCount = await countBytes(file).catch(() => null);
  return byteCount === size ? file : throwFileChanged(name);
}

async function archiveFiles(name, members) {
  if (!members.length) throw new UserError(`${name} contains no files.`);
  for (const { file } of members) await verifyFileUnchanged(file);
  return createTar(members);
}

export const fromFile = (file) => ({ name: file.name, file, read: () => verifyFileUnchanged(file) });

export const fromUrl = (name, url) => ({ name, read: async () => (await fetch(url)).blob() });

/** Create a source that treats individual `files` as one directory. */
export function fromFiles(files) {
  const name = `${files.length} files`;
  return { name, read: () => archiveFiles(name, files.map((file) => ({ path: file.name, file }))) };
}

export function fromSelectedDirectory(files) {
  const name = `${files[0].webkitRelativePath.split("/")[0]}/`;
  const members = files.map((file) => ({ path: file.webkitRelativePath.slice(name.length), file }));
  return { name, read: () => archiveFiles(name, members.filter(({ path }) => !isHidden(path))) };
}

/** Create a source from a dropped `item`. Its entry is reopened on each read, so it reflects later changes. */
export function fromDroppedItem(item) {
  const file = item.getAsFile();
  const entry = item.webkitGetAsEntry();
  if (!entry) return fromFile(file);
  const name = entry.isDirectory ? `${entry.name}/` : entry.name;
  const translateReadError = (promise) => promise.catch(() => throwFileChanged(name));
  if (entry.isDirectory) return { name, read: async () => archiveFiles(name, await translateReadError(listDirectoryMembers(entry, ""))) };
  return { name, file, read: async () => verifyFileUnchanged(await translateReadError(getEntryFile(entry))) };
}

const getEntryFile = (entry) => new Promise((resolve, reject) => entry.file(resolve, reject));

async function listDirectoryMembers(directory, prefix) {
  const reader = directory.createReader();
  const readNextBatch = () => new Promise((resolve, reject) => reader.readEntries(resolve, reject));
  const entries = [];
  for (let batch = await readNextBatch(); batch.length; batch = await readNextBatch()) entries.push(...batch);

  async function listEntryMembers(entry) {
    const path = prefix + entry.name;
    return entry.isDirectory ? listDirectoryMembers(entry, `${path}/`) : [{ path, file: await getEntryFile(entry) }];
  }
  return (await Promise.all(entries.filter(({ name }) => !isHidden(name)).map(listEntryMembers))).flat();
}

/** Return a score above 0 if the source is likely predictions. Content takes precedence over `name`. */
export async function scorePredictionLikelihood({ name, file }) {
  if (file && SCORE_FIELD_PATTERN.test(await file.slice(0, 1 << 16).text())) return 2;
  if (PREDICTIONS_NAME_PATTERN.test(name)) return 1;
  return GROUND_TRUTH_NAME_PATTERN.test(name) ? -1 : 0;
}
