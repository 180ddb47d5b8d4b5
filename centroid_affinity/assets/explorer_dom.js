// Elements, numbers and links. Names and texts come from users, and enter the page only as text nodes.

export const h = (tag, props, ...children) => {
  const node = Object.assign(document.createElement(tag), props);
  node.append(...children);
  return node;
};

export const fixed = (x, digits = 2) =>
  typeof x !== "number" ? "–" : x.toFixed(digits).replace(/^-(?=[0.]*$)/, "").replace("-", "−");
export const significant = (x, digits = 3) =>
  typeof x !== "number" ? "–" : String(Number(x.toPrecision(digits))).replace(/^-/, "−");
// A move of a decision, in logits.
export const logits = (x) => (typeof x === "number" && Math.abs(x) < 0.001 ? "about 0" : significant(x, 2));
// Most atoms of a large dictionary are active in less than 0.1% of the rows.
export const percent = (x) => `${x > 0 && x < 0.001 ? Number((100 * x).toPrecision(1)) : fixed(100 * x, 1)}%`;
export const count = (n) => n.toLocaleString("en");
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const breakable = (text) => text.split(/(?<=_|::)/).flatMap((part) => [part, h("wbr", {})]);

export const address = (place) => `#${new URLSearchParams(place)}`;
export const link = (space, key, value, text) =>
  h("a", { href: address({ space: space.name, [key]: value }) }, ...breakable(text));
