// An atom's examples: pictures with heat maps, and passages with highlighted tokens.
import { breakable, h, significant } from "./explorer_dom.js";

// Heat has a digit from 1 to 9 for each active place, and a letter for each run of silent ones.
const levels = (heat) =>
  [...heat.replace(/[A-Z]/g, (run) => "0".repeat(run.charCodeAt(0) - 64))].map(Number);

const shade = (grid, heat) => {
  const [height, width] = grid.map((side) => Math.min(16, side));
  const canvas = h("canvas", { width, height });
  const pen = canvas.getContext("2d");
  for (const [i, level] of levels(heat).entries()) {
    pen.fillStyle = `rgba(10, 14, 30, ${0.55 * (1 - level / 9) ** 3})`;
    pen.fillRect(i % width, Math.floor(i / width), 1, 1);
  }
  return canvas;
};

const outline = ([rows, columns], place) => {
  const box = h("span", { className: "peak" });
  const [top, left] = [Math.floor(place / columns) / rows, (place % columns) / columns];
  const shares = { top, left, height: 1 / rows, width: 1 / columns };
  for (const [side, share] of Object.entries(shares)) box.style[side] = `${100 * share}%`;
  return box;
};

const titleOf = ({ name, label }) => (label ? `${label}: ${name}` : name);
const STATES = { 1: "has", 0: "lacks" };

const tile = (space, { sample, code, place, heat }, state, captioned) => {
  const [title, { grid }] = [titleOf(sample), space];
  const isPlaced = grid && place >= 0;
  const marks = [...(heat ? [shade(grid, heat)] : []), ...(isPlaced ? [outline(grid, place)] : [])];
  const blank = h("div", { className: "blank" }, marks.length ? "" : sample.name);
  if (marks.length) blank.style.aspectRatio = `${grid[1]} / ${grid[0]}`;
  const picture = sample.src ? h("img", { src: sample.src, alt: title }) : blank;
  const words = sample.src ? sample.label || sample.name : marks.length ? title : sample.label;
  const outside = grid && space.byPlace && !isPlaced ? " (not at a patch)" : "";
  const caption = h("figcaption", {}, h("b", {}, significant(code)), ...breakable(` ${words ?? ""}${outside}`));
  return h("figure", {},
    h("div", { className: `tile ${STATES[state] ?? ""}`, title }, picture, ...marks),
    ...(captioned || (!sample.src && marks.length) ? [caption] : []));
};

// Each token's start and end in code points, from its gap after the last token and its length.
const spansOf = (sample) => {
  let end = 0;
  return Array.from({ length: sample.spans.length / 2 }, (_, token) => {
    const start = end + sample.spans[2 * token];
    end = start + sample.spans[2 * token + 1];
    return [start, end];
  });
};

// Runs of text that are marked alike. A token may be a part of a character, and an emoji many
// characters, so each grapheme is marked whole, by the strongest token that touches it.
const runs = (text, tokens) => {
  const [from, to] = [Math.min(...tokens.map((t) => t.start)), Math.max(...tokens.map((t) => t.end))];
  const found = [];
  let end = 0;
  for (const { segment } of new Intl.Segmenter().segment(text)) {
    const start = end;
    end += [...segment].length;
    if (end <= from) continue;
    if (start >= to) break;
    const touching = tokens.filter((t) => t.start < end && t.end > start && t.end > t.start);
    const level = Math.max(0, ...touching.map((t) => t.level));
    const isPeak = touching.some((t) => t.isPeak);
    const last = found.at(-1);
    if (last?.level === level && last.isPeak === isPeak) last.text += segment;
    else found.push({ text: segment, level, isPeak });
  }
  return { found, before: from > 0, after: to < [...text].length };
};

const marked = ({ text, level, isPeak }, strength) => {
  if (!level) return text;
  const mark = h("mark", { className: isPeak ? "peak" : "" }, text);
  mark.style.setProperty("--heat", 0.12 + 0.6 * strength * (level / 9));
  // A line break has no width of its own to colour.
  mark.classList.toggle("break", /^[\r\n]+$/.test(text));
  return mark;
};

const quotation = (context, { sample, place, heat }, strength) => {
  const first = Math.max(0, place - context[0]);
  const last = place < 0 ? context[0] + context[1] : place + context[1];
  const heats = levels(heat ?? "");
  const tokens = spansOf(sample).slice(first - sample.first, last + 1 - sample.first)
    .map(([start, end], i) => {
      const isPeak = first + i === place;
      return { start, end, isPeak, level: isPeak ? 9 : heats[i] ?? 0 };
    });
  const { found, before, after } = tokens.length ? runs(sample.text, tokens) : { found: [{ text: sample.text }] };
  const className = `${before || sample.cut[0] ? "cut-before" : ""} ${after || sample.cut[1] ? "cut-after" : ""}`;
  const isUnwritten = tokens.some((t) => t.isPeak && t.start === t.end);
  return {
    quoted: h("blockquote", { dir: "auto", className }, ...found.map((run) => marked(run, strength))),
    remark: isUnwritten ? " (at a token that is not in the text, such as a start or an end)" : "",
  };
};

const passage = (data, atom, example, state) => {
  const { label } = example.sample;
  const { quoted, remark } = quotation(data.context, example, example.code / atom.peak);
  const caption = h("figcaption", {}, h("b", {}, significant(example.code)),
    ...(label ? [" in a text of class ", h("bdi", {}, label)] : []), remark);
  return h("figure", { className: `passage ${STATES[state] ?? ""}` }, quoted, caption);
};

// A sample that the page had no room for is given by its name.
export const examplesOf = (data, atom) =>
  atom.examples.map(([id, kind, code, place, heat]) => ({
    sample: typeof id === "string" ? { name: id } : data.samples.get(id),
    kind: ["top", "stand-in", "typical"][kind], code, place, heat,
  }));

// An atom's first three pictures, small enough for a line of the list.
export const preview = (data, space, atom) => {
  const pictured = examplesOf(data, atom).filter(({ sample, kind }) => sample.src && kind !== "typical");
  return h("div", { className: "strip small" },
    ...pictured.slice(0, 3).map((example) => tile(space, { ...example, heat: "" })));
};

// `states` says of each example whether it has the open concept.
export const strip = (data, space, atom, examples, states) => {
  const shown = examples.map((example, i) => example.sample.text === undefined
    ? tile(space, example, states?.[i], states === undefined) : passage(data, atom, example, states?.[i]));
  const layout = data.noun === "text" ? "texts" : states === undefined ? "large" : "";
  return h("div", { className: `strip ${layout}` }, ...shown);
};
