// The panel of the concept or the atom that is open.
import { breakable, capital, fixed, h, link, logits, percent, significant } from "./explorer_dom.js";
import { examplesOf, strip } from "./explorer_examples.js";

const NULLS = ["isotropic", "covariance", "rows"];
const LEFT_OUT = "left out to keep the page small";

const section = (title, parts) => (parts.length ? [h("h4", {}, title), ...parts] : []);
const hint = (text) => h("p", {}, h("small", {}, text));
const atomLink = (space, id) => link(space, "atom", id, `Atom ${id}`);
const aside = (atom) => !(atom?.name || atom?.tokens) ? []
  : [atom.name ? " (model-labelled: " : " (", h("bdi", {}, atom.name || atom.tokens), ")"];
const strongest = (examples) => examples.filter(({ kind }) => kind !== "typical");

const nullTable = (c) => {
  const cells = (tag, ...texts) =>
    h("tr", {}, ...texts.map((text, i) => h(tag, { className: i ? "" : "text" }, text)));
  const line = (title, key, prefix) =>
    cells("td", title, ...[key, ...NULLS.map((n) => prefix + n)].map((k) => fixed(c[k])));
  return h("table", {},
    h("thead", {}, cells("th", "", "Observed", ...NULLS.map(capital))),
    h("tbody", {}, line("Best atom", "correlation", "correlation_"), line("Small cone", "observed", "")));
};

const use = (data, c) => {
  if (typeof c.effect !== "number" && typeof c.used !== "boolean") return [];
  const verdict = { true: "Used.", false: "Not shown to be used." }[c.used]
    ?? "The data cannot tell whether it is used.";
  const effect = typeof c.effect !== "number" ? ""
    : ` Its effect on the ${data.decider}'s decision is ${logits(c.effect)}.`;
  return [h("p", {}, h("b", {}, verdict), effect)];
};

export const conceptPanel = (data, space, c) => {
  const strips = (lines, what) => lines.flatMap(([id, value, states]) => {
    const atom = space.byNumber.get(id);
    return [
      h("p", {}, atomLink(space, id), `, ${what} ${fixed(value)}`, ...aside(atom)),
      ...(atom ? [strip(data, space, atom, strongest(examplesOf(data, atom)), states)] : []),
    ];
  });
  const top = [
    h("h3", {}, ...breakable(c.concept)), h("p", {}, h("b", {}, `${capital(c.verdict)}.`)), ...use(data, c)];
  if (c.probe === null) return top;
  const best = c.best_atom === null ? ["No atom rises with it."]
    : ["Its best atom is ", atomLink(space, c.best_atom), `, with correlation ${fixed(c.correlation)}.`];
  const key = `Each atom is shown with its strongest ${data.noun}s. A green line marks those that have the `
    + `concept${data.byRow ? " where the atom is strongest" : ""}, and a grey line those that lack it.`;
  return [
    ...top,
    h("p", {}, `Its probe scores ${fixed(c.probe)}. With its labels shuffled `
      + `${c.shuffled}, a probe scores ${fixed(c.probe_shuffled)}. `, ...best),
    nullTable(c),
    ...(c.firing.length + c.composed.length ? [hint(key)] : []),
    ...section("Atoms that fire with it", strips(c.firing, "correlation")),
    ...section("Atoms that compose it: its small cone", strips(c.composed, "weight")),
  ];
};

const facts = (data, space, a) => {
  const nearest = !a.concept ? [] : [" Its nearest concept is ",
    link(space, "concept", a.concept, a.concept), `, with correlation ${fixed(a.correlation)}.`];
  const rate = a.peak === null ? "It is silent on the held-out rows."
    : `It is active in ${percent(a.active)} of the held-out rows, and its largest code is ${significant(a.peak)}.`;
  const contribution = typeof a.contribution !== "number" ? ""
    : ` Its largest contribution to the ${data.decider}'s decision for one class is ${logits(a.contribution)}.`;
  const name = a.name ? ["Model-labelled name: ", h("b", {}, a.name), "."]
    : ["No word fits it better than chance, so it has no model-labelled name."];
  return [...("name" in a ? [h("p", {}, ...name)] : []), h("p", {}, rate, contribution, ...nearest)];
};

const examples = (data, space, a) => {
  const all = examplesOf(data, a);
  const [top, typical] = [strongest(all), all.filter(({ kind }) => kind === "typical")];
  const shown = (chosen, key) =>
    chosen.length ? [strip(data, space, a, chosen), ...(key ? [hint(key)] : [])] : [];
  const missing = top.some(({ kind }) => kind === "stand-in") ? ` Some stronger ${data.noun}s were ${LEFT_OUT}.` : "";
  const key = `The number is the atom's code. ${space.keys[Number(all.some(({ heat }) => heat))]}${missing}`;
  return [
    ...section(`Strongest ${data.noun}s`, shown(top, key)),
    ...section(`Typical ${data.noun}s, from across the rest of its range`, shown(typical)),
  ];
};

const neighbours = (data, space, a) => {
  const lines = a.nearest.flatMap(([id, cosine]) => {
    const other = space.byNumber.get(id);
    const top = data.noun === "image" && other ? strongest(examplesOf(data, other)) : [];
    return [
      h("p", {}, atomLink(space, id), `, cosine ${fixed(cosine)}`, ...aside(other)),
      ...(top[0]?.sample.src ? [strip(data, space, other, top, "")] : []),
    ];
  });
  return section("Nearest live atoms", lines);
};

export const atomPanel = (data, space, a) => {
  const concepts = (key, what) => space.concepts
    .flatMap((c) => c[key].filter(([id]) => id === a.atom).map(([, value]) => [c.concept, value]))
    .sort((x, y) => y[1] - x[1])
    .map(([name, value]) => h("p", {}, link(space, "concept", name, name), `, ${what} ${fixed(value)}`));
  return [
    h("h3", {}, `Atom ${a.atom}`),
    ...facts(data, space, a),
    ...examples(data, space, a),
    ...section("Concepts that it fires with", concepts("firing", "correlation")),
    ...section("Concepts that it helps to compose", concepts("composed", "weight")),
    ...neighbours(data, space, a),
  ];
};

export const absentPanel = (title, wasLeftOut) =>
  [h("h3", {}, ...breakable(title)), h("p", {}, wasLeftOut ? `It was ${LEFT_OUT}.` : "It is not in this audit.")];
