// The audit's explorer: a list of concepts or atoms, and a panel for the one that is open.
// What is open lives in the address, after the #, so that Back, Forward, reload and links work.
// Names come from users, and enter the page only as text nodes.
{
  const h = (tag, props, ...children) => {
    const node = Object.assign(document.createElement(tag), props);
    node.append(...children);
    return node;
  };
  const fixed = (x, digits = 2) =>
    x === null ? "–" : x.toFixed(digits).replace(/^-(?=[0.]*$)/, "").replace("-", "−");
  const percent = (x) => `${fixed(100 * x, 1)}%`;
  const capital = (text) => text[0].toUpperCase() + text.slice(1);
  const breakable = (text) => text.split(/(?<=_|::)/).flatMap((part) => [part, h("wbr", {})]);
  const address = (place) => `#${new URLSearchParams(place)}`;

  const STANDINGS = ["no", "cannot tell", "encoded", "found"];
  const NULLS = ["isotropic", "covariance", "rows"];
  // A column is its title, its key in the CSV file, and how a value reads.
  const COLUMNS = {
    concepts: [
      ["Concept", "concept", String, "text"],
      ["Verdict", "standing", (n) => STANDINGS[n], "text verdict"],
      ["Probe", "probe", fixed],
      ["Correlation", "correlation", fixed],
    ],
    atoms: [
      ["Atom", "atom", String],
      ["Concept", "concept", (name) => name ?? "–", "text"],
      ["Active", "active", percent],
      ["Correlation", "correlation", fixed],
    ],
  };
  const LONGEST_LIST = 2000;

  const ordered = (a, b, sign) => {
    if (a === null || b === null) return (a === null) - (b === null);
    return sign * (typeof a === "string" ? a.localeCompare(b) : a - b);
  };

  const shade = ([columns, digits]) => {
    const canvas = h("canvas", { width: columns, height: digits.length / columns });
    const pen = canvas.getContext("2d");
    for (const [i, heat] of [...digits].entries()) {
      pen.fillStyle = `rgba(10, 14, 30, ${0.55 * (1 - heat / 9) ** 3})`;
      pen.fillRect(i % columns, Math.floor(i / columns), 1, 1);
    }
    return canvas;
  };

  // An atom's top images. `states` says of each whether it has the open concept.
  const strip = (images, atom, states) => {
    if (!atom.top.length) {
      const why = atom.active ? "Its images were left out to keep the page small." : "";
      return h("p", {}, why || "It is silent on the held-out images.");
    }
    const tiles = atom.top.map(([id, heat], i) => {
      const { src, label, path } = images[id];
      const title = label ? `${label}: ${path}` : path;
      const className = `tile ${{ 1: "has", 0: "lacks" }[states?.[i]] ?? ""}`;
      const parts = src ? [h("img", { src, alt: title }), ...(heat ? [shade(heat)] : [])] : [path];
      const caption = states ? [] : [h("figcaption", {}, label || path)];
      return h("figure", {}, h("div", { className, title }, ...parts), ...caption);
    });
    return h("div", { className: states ? "strip" : "strip large" }, ...tiles);
  };

  const link = (space, key, value, text) =>
    h("a", { href: address({ space, [key]: value }) }, ...breakable(text));

  const nullTable = (c) => {
    const cells = (tag, ...texts) =>
      h("tr", {}, ...texts.map((text, i) => h(tag, { className: i ? "" : "text" }, text)));
    const line = (title, key, prefix) =>
      cells("td", title, ...[key, ...NULLS.map((n) => prefix + n)].map((k) => fixed(c[k])));
    return h("table", {},
      h("thead", {}, cells("th", "", "Observed", ...NULLS.map(capital))),
      h("tbody", {}, line("Best atom", "correlation", "correlation_"), line("Small cone", "observed", "")));
  };

  const conceptPanel = (data, name, c) => {
    const { atoms } = data.spaces[name];
    const atomLink = (id) => link(name, "atom", id, `Atom ${id}`);
    const section = (title, lines, what) => !lines.length ? [] : [
      h("h4", {}, title),
      ...lines.flatMap(([id, value, states]) => [
        h("p", {}, atomLink(id), `, ${what} ${fixed(value)}`),
        strip(data.images, atoms[id], states),
      ]),
    ];
    const top = [h("h3", {}, ...breakable(c.concept)), h("p", {}, h("b", {}, `${capital(c.verdict)}.`))];
    if (c.probe === null) return top;
    const best = c.best_atom === null ? ["No atom rises with it."]
      : ["Its best atom is ", atomLink(c.best_atom), `, with correlation ${fixed(c.correlation)}.`];
    return [
      ...top,
      h("p", {}, `Its probe scores ${fixed(c.probe)}. With its labels shuffled `
        + `${c.shuffled}, a probe scores ${fixed(c.probe_shuffled)}. `, ...best),
      nullTable(c),
      ...section("Atoms that fire with it", c.firing, "correlation"),
      ...section("Atoms that compose it: its small cone", c.composed, "weight"),
    ];
  };

  const atomPanel = (data, name, a) => {
    const conceptLink = (concept) => link(name, "concept", concept, concept);
    const section = (title, key, what) => {
      const lines = data.spaces[name].concepts
        .flatMap((c) => c[key].filter(([id]) => id === a.atom).map(([, value]) => [c.concept, value]))
        .sort((x, y) => y[1] - x[1])
        .map(([concept, value]) => h("p", {}, conceptLink(concept), `, ${what} ${fixed(value)}`));
      return lines.length ? [h("h4", {}, title), ...lines] : [];
    };
    const nearest = a.concept === null ? []
      : [" Its nearest concept is ", conceptLink(a.concept), `, with correlation ${fixed(a.correlation)}.`];
    return [
      h("h3", {}, `Atom ${a.atom}`),
      h("p", {}, `It is active in ${percent(a.active)} of the held-out rows.`, ...nearest),
      strip(data.images, a),
      ...section("Concepts that it fires with", "firing", "correlation"),
      ...section("Concepts that it helps to compose", "composed", "weight"),
    ];
  };

  class Explorer {
    constructor(root) {
      this.root = root;
      this.data = JSON.parse(root.dataset.content);
      this.sorts = { concepts: [1, -1], atoms: [3, -1] };
      this.list = h("div", { className: "list", onkeydown: (event) => this.step(event) });
      this.panel = h("div", { className: "panel" });
      root.replaceChildren(this.controls(), h("div", { className: "panes" }, this.list, this.panel));
      window.addEventListener("hashchange", () => root.isConnected && this.arrive());
      document.addEventListener("click", (event) => this.follow(event));
      this.arrive();
    }

    controls() {
      const buttons = (name, values) => h("span", {}, ...values.flatMap((value) => [
        h("button", { name, value, onclick: () => this.switch(name, value) }, capital(value)), " "]));
      this.search = h("input", {
        type: "search", placeholder: "Name or atom number", ariaLabel: "Search",
        oninput: () => this.drawList(),
        onkeydown: (event) => event.key === "Enter" && this.list.querySelector("a")?.click(),
      });
      this.order = h("select", { ariaLabel: "Sort by", onchange: () => this.sortBy(this.order.selectedIndex) });
      const heat = h("input", {
        type: "checkbox", checked: true,
        onchange: () => this.panel.classList.toggle("cold", !heat.checked),
      });
      return h("nav", {},
        buttons("space", Object.keys(this.data.spaces)), buttons("tab", ["concepts", "atoms"]),
        this.search, this.order, ...(this.data.heat ? [h("label", {}, heat, " Heat maps")] : []));
    }

    // A concept is the same in every space, and an atom is not.
    switch(name, value) {
      const place = { space: this.space, tab: this.tab, [name]: value };
      const stays = name === "space" && this.tab === "concepts";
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
      const { spaces } = this.data;
      const tab = asked.has("atom") || asked.get("tab") === "atoms" ? "atoms" : "concepts";
      const kept = history.state?.explorer;
      this.search.value = kept?.search ?? (tab === this.tab ? this.search.value : "");
      this.sorts = kept?.sorts ?? this.sorts;
      this.space = Object.hasOwn(spaces, asked.get("space")) ? asked.get("space") : Object.keys(spaces)[0];
      this.tab = tab;
      const key = COLUMNS[tab][0][1];
      const named = spaces[this.space][tab].find((item) => String(item[key]) === asked.get(key));
      this.item = named ?? this.sorted(tab, spaces[this.space][tab])[0];
      this.draw();
      if (named && this.reveal !== false) {
        this.panel.querySelector("h3").focus({ preventScroll: true });
        requestAnimationFrame(() => this.bringIntoView());
      }
      this.reveal = true;
    }

    bringIntoView() {
      const { top } = this.panel.getBoundingClientRect();
      if (top < 0 || top > window.innerHeight / 2) this.panel.scrollIntoView();
    }

    draw() {
      for (const button of this.root.querySelectorAll("nav button")) {
        button.ariaPressed = this[button.name] === button.value;
      }
      const panel = this.tab === "atoms" ? atomPanel : conceptPanel;
      this.panel.replaceChildren(...panel(this.data, this.space, this.item));
      this.panel.querySelector("h3").tabIndex = -1;
      this.panel.scrollTop = 0;
      this.drawList();
      const { list } = this;
      const offset = (list.querySelector(".chosen") ?? list).getBoundingClientRect().top
        - list.getBoundingClientRect().top;
      if (offset < 30 || offset > list.clientHeight - 30) list.scrollTop += offset - 100;
    }

    sorted(tab, items) {
      const [column, sign] = this.sorts[tab];
      const key = COLUMNS[tab][column][1];
      return [...items].sort((a, b) =>
        ordered(a[key], b[key], sign) || ordered(a.correlation, b.correlation, -1));
    }

    sortBy(column) {
      const [last, sign] = this.sorts[this.listed];
      const rises = ["atom", "concept"].includes(COLUMNS[this.listed][column][1]);
      this.sorts[this.listed] = [column, column === last ? -sign : rises ? 1 : -1];
      this.drawList();
    }

    // The kind of the items that match the search, and those items. A number means an atom.
    matches() {
      const query = this.search.value.trim().toLowerCase();
      const space = this.data.spaces[this.space];
      const text = (item) => [item.concept ?? "", ...(item.top ?? []).map(([id]) => this.data.images[id].label)];
      const found = space[this.tab].filter((item) =>
        query.split(/\s+/).every((word) => text(item).join(" ").toLowerCase().includes(word)));
      const atom = space.atoms[Number(query.match(/^(?:atom\s*)?(\d+)$/)?.[1])];
      if (atom && (this.tab === "atoms" || !found.length)) return ["atoms", [atom]];
      return [this.tab, this.sorted(this.tab, found)];
    }

    drawList() {
      const [tab, items] = this.matches();
      const [columns, [column, sign]] = [COLUMNS[tab], this.sorts[tab]];
      this.listed = tab;
      const head = columns.map(([title, , , className = ""], i) => h("th",
        { className, onclick: () => this.sortBy(i) },
        title + (i !== column ? "" : sign < 0 ? "\u00a0▾" : "\u00a0▴")));
      const rows = items.slice(0, LONGEST_LIST).map((item) => this.row(columns, item));
      const more = items.length - rows.length;
      const end = more ? `Search or sort to reach the other ${more}.` : "";
      this.list.replaceChildren(
        h("table", {}, h("thead", {}, h("tr", {}, ...head)), h("tbody", {}, ...rows)),
        h("p", {}, items.length ? end : "Nothing matches."));
      const stop = this.list.querySelector(".chosen a") ?? this.list.querySelector("a");
      if (stop) stop.tabIndex = 0;
      this.order.replaceChildren(...columns.map(([title], i) =>
        h("option", { selected: i === column }, `By ${title.toLowerCase()}`)));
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
}
