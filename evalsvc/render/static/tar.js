// Packs a directory into a tar Blob that references its files without copying them.

const BLOCK_SIZE = 512;
const encodeText = (text) => new TextEncoder().encode(text);
const formatOctal = (number, digits) => number.toString(8).padStart(digits, "0");

function createEntry(type, content) {
  const header = new Uint8Array(BLOCK_SIZE);
  const writeField = (offset, text) => header.set(encodeText(text), offset);
  writeField(0, "file");
  writeField(124, formatOctal(content.size, 11));
  writeField(148, " ".repeat(8)); // the checksum is computed with its own field set to spaces
  writeField(156, type);
  writeField(257, "ustar  ");
  writeField(148, formatOctal(header.reduce((sum, byte) => sum + byte), 7));
  return [header, content, new Uint8Array(-content.size & (BLOCK_SIZE - 1))];
}

/** Return a tar of `members`, each `{ path, file }`. Every path is written as a GNU long-name entry. */
export function createTar(members) {
  const parts = members.flatMap(({ path, file }) => [...createEntry("L", new Blob([`${path}\0`])), ...createEntry("0", file)]);
  return new Blob([...parts, new Uint8Array(2 * BLOCK_SIZE)]);
}
