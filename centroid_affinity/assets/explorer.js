// The audit's explorer: a list of concepts or atoms, and a panel for the one that is open.
// What is open lives in the address, after the #, so that Back, Forward, reload and links work.
import { address, breakable, capital, count, fixed, h, link, logits, percent } from "./explorer_dom.js";
import { examplesOf, preview } from "./explorer_examples.js";
import { absentPanel, atomPanel, conceptPanel } from "./explorer_panels.js";

const STANDINGS = ["no", "cannot tell", "encoded", "found"];
const verdict = (n) => (n < 4 ? STANDINGS[n] : n === 4 ? "used" : `${STANDINGS[n - 4]}, used`);
const words = (text) => text ?? "–";
// A column is its title, its key in the CSV file, and how a value reads. An empty one is not shown.
const COLUMNS = {
  concepts: [
    ["Concept", "concept", String, "text"],
    ["Verdict", "standing", verdict, "text verdict"],
    ["Probe", "probe", fixed],
    ["Correlation", "correlation", fixed, "wide"],
  ],
  atoms: [
    ["Atom", "atom", String],
    ["Model-labelled name", "name", words, "text"],
    ["Top tokens", "tokens", words, "text"],
    ["Concept", "concept", words, "text"],
    ["Active", "active", percent, "rate"],
    ["Correlation", "correlation", fixed, "wide"],
    ["Contribution", "contribution", logits, "wide"],
  ],
};
const PAGE = 300;
const collator = new Intl.Collator();

const ordered = (a = null, b = null, sign = -1) => {
  if (a === null || b === null) return (a === null) - (b === null);
  return sign * (typeof a === "string" ? collator.compare(a, b) : a - b);
};

// The list has room for four columns: the first two, the one that it is sorted by, and the firing rate.
const fourOf = (columns, sortKey) => {
  const need = ([, key], i) => (i < 2 || key === sortKey ? 0 : key === "active" ? 1 : 2);
  const chosen = [0, 1, 2].flatMap((level) => columns.filter((column, i) => need(column, i) === level));
  return columns.filter((column) => chosen.slice(0, 4).includes(column));
};

// A space's atoms arrive as bare lists of values.
const unpacked = (space) => {
  const atoms = space.atoms.map((line) => Object.fromEntries(space.fields.map((key, i) => [key, line[i]])));
  const filled = COLUMNS.atoms.filter(([, key], i) => !i || atoms.some((atom) => (atom[key] ?? null) !== null));
  const columns = { concepts: COLUMNS.concepts, atoms: filled };
  return { ...space, atoms, columns, byNumber: new Map(atoms.map((atom) => [atom.atom, atom])) };
};

class Explorer {
  constructor(root) {
    this.root = root;
    this.data = JSON.parse(root.querySelector("script").textContent);
    this.hasPictures = this.data.samples.some(({ src }) => src);
    this.data.samples = new Map(this.data.samples.map((sample) => [sample.id, sample]));
    this.spaces = this.data.spaces.map(unpacked);
    this.tabs = this.spaces.some((space) => space.concepts.length) ? ["concepts", "atoms"] : ["atoms"];
    this.sorts = { concepts: ["standing", -1], atoms: [this.tabs.length > 1 ? "correlation" : "active", -1] };
    this.list = h("div", { className: "list", onkeydown: (event) => this.step(event) });
    this.panel = h("div", { className: "panel" });
    root.replaceChildren(this.controls(), h("div", { className: "panes" }, this.list, this.panel));
    window.addEventListener("hashchange", () => root.isConnected && this.arrive());
    document.addEventListener("click", (event) => this.follow(event));
    this.arrive();
  }

  controls() {
    const buttons = (name, values) => h("span", {}, ...values.flatMap(([value, title]) => [
      h("button", { name, value, onclick: () => this.switch(name, value) }, title), " "]));
    this.search = h("input", {
      type: "search", placeholder: "Word or atom number", ariaLabel: "Search",
      oninput: () => this.drawList(),
      onkeydown: (event) => event.key === "Enter" && this.list.querySelector("a")?.click(),
    });
    this.order = h("select", { ariaLabel: "Sort by", onchange: () => this.sortBy(this.order.value) });
    const heat = h("input", {
      type: "checkbox", checked: true,
      onchange: () => this.panel.classList.toggle("cold", !heat.checked),
    });
    return h("nav", {},
      buttons("space", this.spaces.map(({ name, title }) => [name, title])),
      ...(this.tabs.length > 1 ? [buttons("tab", this.tabs.map((tab) => [tab, capital(tab)]))] : []),
      this.search, this.order, ...(this.spaces.some(({ grid }) => grid) ? [h("label", {}, heat, " Heat maps")] : []));
  }

  // A concept is the same in every space, and an atom is not.
  switch(name, value) {
    const place = { space: this.space.name, tab: this.tab, [name]: value };
    const stays = name === "space" && this.tab === "concepts" && this.item;
    this.go(address(stays ? { space: value, concept: this.item.concept } : place), false);
  }

  // A notebook's frame would load a link to "#…" as another page, so links are followed here.
  follow(event) {
    const target = event.target.closest?.('a[href^="#space="]');
    const isPlain = !(event.ctrlKey || event.metaKey || event.shiftKey || event.defaultPrevented);
    if (!target || !isPlain || !this.root.isConnected) return;
    event.preventDefault();
    this.go(target.getAttribute("href"), true);
  }

  go(hash, reveal) {
    this.reveal = reveal;
    if (location.hash === hash) this.arrive();
    else location.hash = hash;
  }

  // Show what the address names. Each step of the history also keeps its search and its order.
  arrive() {
    const asked = new URLSearchParams(location.hash.slice(1));
    const wantsAtoms = asked.has("atom") || asked.get("tab") === "atoms";
    const tab = wantsAtoms ? "atoms" : this.tabs[0];
    const kept = history.state?.explorer;
    this.search.value = kept?.search ?? (tab === this.tab ? this.search.value : "");
    this.sorts = kept?.sorts ?? this.sorts;
    this.space = this.spaces.find(({ name }) => name === asked.get("space")) ?? this.spaces[0];
    this.tab = tab;
    const key = COLUMNS[tab][0][1];
    const named = asked.get(key);
    this.item = named === null ? this.sorted(tab, this.space[tab])[0]
      : this.space[tab].find((item) => String(item[key]) === named);
    this.draw(named ?? "");
    if (named !== null && this.reveal !== false) {
      this.panel.querySelector("h3").focus({ preventScroll: true });
      requestAnimationFrame(() => this.bringIntoView());
    }
    this.reveal = true;
  }

  bringIntoView() {
    const { top } = this.panel.getBoundingClientRect();
    if (top < 0 || top > window.innerHeight / 2) this.panel.scrollIntoView();
  }

  draw(named) {
    for (const button of this.root.querySelectorAll("nav button")) {
      button.ariaPressed = { space: this.space.name, tab: this.tab }[button.name] === button.value;
    }
    const panel = this.tab === "atoms" ? atomPanel : conceptPanel;
    const isPartial = this.space[this.tab].length < this.space.totals[this.tab];
    this.panel.replaceChildren(...(this.item ? panel(this.data, this.space, this.item)
      : absentPanel(this.tab === "atoms" ? `Atom ${named}` : named, isPartial)));
    this.panel.querySelector("h3").tabIndex = -1;
    this.panel.scrollTop = 0;
    this.drawList();
    const { list } = this;
    const offset = (list.querySelector(".chosen") ?? list).getBoundingClientRect().top
      - list.getBoundingClientRect().top;
    if (offset < 30 || offset > list.clientHeight - 30) list.scrollTop += offset - 100;
  }

  sorted(tab, items) {
    const [key, sign] = this.sorts[tab];
    return [...items].sort((a, b) =>
      ordered(a[key], b[key], sign) || ordered(a.correlation, b.correlation) || ordered(a.active, b.active));
  }

  sortBy(key) {
    const [last, sign] = this.sorts[this.listed];
    const rises = ["atom", "concept", "name", "tokens"].includes(key);
    this.sorts[this.listed] = [key, key === last ? -sign : rises ? 1 : -1];
    this.drawList();
  }

  // What a search looks in. An atom is also known by the classes of its strongest examples.
  searched(item) {
    const examples = "atom" in item ? examplesOf(this.data, item) : [];
    const labels = examples.map(({ kind, sample }) => (kind === "typical" ? "" : sample.label));
    return [item.concept, item.name, item.tokens, ...labels].join(" ").toLowerCase();
  }

  // The kind of the items that match the search, and those items. A number means an atom.
  matches() {
    const query = this.search.value.trim().toLowerCase();
    const parts = query.split(/\s+/);
    const found = !query ? this.space[this.tab] : this.space[this.tab].filter((item) => {
      item.searched ??= this.searched(item);
      return parts.every((part) => item.searched.includes(part));
    });
    const atom = this.space.byNumber.get(Number(query.match(/^(?:atom\s*)?(\d+)$/)?.[1]));
    if (atom && !found.length) return ["atoms", [atom]];
    const first = atom && this.tab === "atoms" ? [atom] : [];
    return [this.tab, [...first, ...this.sorted(this.tab, found).filter((item) => item !== first[0])]];
  }

  drawList() {
    const [tab, items] = this.matches();
    const [columns, [sortKey, sign]] = [this.space.columns[tab], this.sorts[tab]];
    const shown = fourOf(columns, sortKey);
    this.listed = tab;
    const head = shown.map(([title, key, , className = ""]) => h("th",
      { className, onclick: () => this.sortBy(key) },
      title + (key !== sortKey ? "" : sign < 0 ? "\u00a0▾" : "\u00a0▴")));
    // Where the list has a column to spare, it shows each atom's pictures.
    const hasPreview = tab === "atoms" && shown.length < 4 && this.hasPictures;
    if (hasPreview) head.push(h("th", { className: "text pictures" }, "Strongest images"));
    const row = (item) => {
      const line = this.row(shown, item);
      if (hasPreview) line.append(h("td", {}, preview(this.data, this.space, item)));
      return line;
    };
    const body = h("tbody", {});
    const more = h("button", { onclick: () => extend() });
    const extend = () => {
      body.append(...items.slice(body.rows.length, body.rows.length + PAGE).map(row));
      more.textContent = `Show more of the other ${count(items.length - body.rows.length)}`;
      more.hidden = items.length === body.rows.length;
    };
    extend();
    this.list.replaceChildren(
      h("table", {}, h("thead", {}, h("tr", {}, ...head)), body), h("p", {}, items.length ? more : "Nothing matches."));
    const stop = this.list.querySelector(".chosen a") ?? this.list.querySelector("a");
    if (stop) stop.tabIndex = 0;
    this.order.replaceChildren(...columns.map(([title, key]) =>
      h("option", { value: key, selected: key === sortKey }, `By ${title.toLowerCase()}`)));
    history.replaceState({ ...history.state, explorer: { search: this.search.value, sorts: this.sorts } }, "");
  }

  row(columns, item) {
    const key = columns[0][1];
    const opener = Object.assign(link(this.space, key, item[key], String(item[key])), { tabIndex: -1 });
    const cells = columns.map(([, name, say, className = ""], i) =>
      h("td", { className }, ...(i ? breakable(say(item[name])) : [opener])));
    const onclick = (event) => event.target.closest("a") || opener.click();
    return h("tr", { className: item === this.item ? "chosen" : "", onclick }, ...cells);
  }

  // The list is one tab stop, and the arrow keys move within it.
  step(event) {
    const links = [...this.list.querySelectorAll("a")];
    const at = links.indexOf(event.target);
    const next = links[{ ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: links.length - 1 }[event.key]];
    if (at < 0 || !next) return;
    event.preventDefault();
    event.target.tabIndex = -1;
    next.tabIndex = 0;
    next.focus();
  }
}

for (const root of document.querySelectorAll(".explorer:not(.started)")) {
  root.classList.add("started");
  new Explorer(root);
}
