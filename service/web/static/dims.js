// The form for dynamic dims. A named dim is asked for once, however many inputs have it.

import { byId, element } from "./dom.js";

const SIZE_OR_NAME = String.raw`\s*(\d+|\d+\s*\.\.\s*\d+|[A-Za-z_]\w*)\s*`;

/** For each input, a function that reads its shape from the form. */
let readers = [];

/** `inputs` maps each name to its dims: sizes, names, and null for a nameless one. Null is an unknown rank. */
export function askForDims(inputs) {
  forgetDims();
  const named = new Map();
  for (const [name, dims] of Object.entries(inputs)) {
    const shown = dims ? dims.map((dim) => dim ?? "?").join(", ") : "unknown rank";
    byId("dim-inputs").append(element("li", {}, element("bdi", {}, name), `: [${shown}]`));
    if (dims === null) {
      const field = addField(`${name}, all dims`, { pattern: `${SIZE_OR_NAME}(,${SIZE_OR_NAME})*`, placeholder: "1, 128" });
      readers.push(() => [name, field.value.split(",").map(parseDim)]);
      continue;
    }
    const parts = dims.map((dim, axis) => {
      if (typeof dim === "number") return dim;
      if (dim === null) return addField(`${name}, axis ${axis}`);
      if (!named.has(dim)) named.set(dim, addField(dim));
      return named.get(dim);
    });
    readers.push(() => [name, parts.map((part) => (typeof part === "number" ? part : parseDim(part.value)))]);
  }
  offerDims(true);
  byId("dim-fields").querySelector("input")?.focus();
}

/** A form that is put away keeps its values, but gives none. */
export function offerDims(wanted) {
  byId("dims").hidden = byId("dims").disabled = !(wanted && readers.length);
}

export function forgetDims() {
  readers = [];
  byId("dim-fields").replaceChildren();
  byId("dim-inputs").replaceChildren();
  offerDims(false);
}

export const givenShapes = () => (byId("dims").hidden ? {} : Object.fromEntries(readers.map((read) => read())));

function addField(label, properties = { pattern: SIZE_OR_NAME }) {
  const field = element("input", { required: true, title: "A size such as 128, a range such as 1..512, or a name", ...properties });
  byId("dim-fields").append(element("label", {}, label, field));
  return field;
}

const parseDim = (text) => (/^\s*\d+\s*$/.test(text) ? Number(text) : text.trim());
