// Draws what scene.py describes, and reports clicks. Text is only ever set as text, never parsed as HTML.

const SVG = "http://www.w3.org/2000/svg";

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat(2).filter((child) => child != null && child !== false));
  return node;
}

// A browser would break a line at the minus sign of an exponent.
const unbroken = (child) =>
  typeof child === "string"
    ? child.split(/(\d(?:\.\d+)?e-\d\d)/).map((part, i) => (i % 2 ? fill(document.createElement("span"), { class: "wb-whole" }, [part]) : part))
    : child;
const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children.flat(2).map(unbroken));
const s = (tag, attributes = {}, ...children) => fill(document.createElementNS(SVG, tag), attributes, children);

function table(header, rows, chosen = -1, wordColumns = 1) {
  const line = (tag, cells, marked) =>
    h("tr", { class: marked && "wb-chosen" }, cells.map((text, i) => h(tag, { class: i < wordColumns && "wb-words" }, text)));
  return h("table", {}, line("th", header, false), rows.map((row, i) => line("td", row, i === chosen)));
}

// The smallest of 1, 2, 5, 10, 20... times a power of ten that is at least `least`.
function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return [1, 2, 5, 10].map((factor) => factor * power).find((step) => step >= least);
}

const short = (value) => String(Number(value.toPrecision(6)));

function axisNumbers(count, row, label = (i) => i) {
  const step = count <= 16 ? 1 : roundStep(count / 16);
  const marks = [];
  for (let i = 0; i < count; i += step) {
    marks.push(h("span", { class: "wb-number", style: `grid-area:${row}/${i + 2}` }, String(label(i))));
  }
  return marks;
}

function createTooltip(root) {
  const node = h("div", { class: "wb-tooltip", role: "tooltip", hidden: "" });
  const hide = () => (node.hidden = true);
  function show(anchor, ...content) {
    node.replaceChildren(...content);
    node.hidden = false;
    const [outer, at] = [root.getBoundingClientRect(), anchor.getBoundingClientRect()];
    const left = at.left + at.width / 2 - outer.left - node.offsetWidth / 2;
    node.style.left = `${Math.max(0, Math.min(left, outer.width - node.offsetWidth))}px`;
    const below = at.bottom - outer.top + 8;
    const fits = below + node.offsetHeight <= outer.height;
    node.style.top = `${fits ? below : Math.max(0, at.top - outer.top - node.offsetHeight - 8)}px`;
  }
  return { node, show, hide };
}

function createMap(model, tooltip) {
  const node = h("div", { class: "wb-grid", role: "group", "aria-label": "Layers by role and block" });
  let buttons = [];
  let looks = []; // What each button was last painted with.
  let described = null;
  let entry = 0; // The one cell that Tab reaches. Arrow keys reach the rest.

  function describe(index) {
    const { cells, schemes, figure } = model.get("catalogue");
    const cell = cells[index];
    described = cell ? index : null;
    buttons.forEach((button, i) => button.classList.toggle("wb-partner", cells[i].decision === cell?.decision));
    if (!cell) return tooltip.hide();
    const chosen = cell.options.findIndex(([scheme]) => scheme === model.get("scene").chosen[cell.decision]);
    const rows = cell.options.map(([scheme, size, kl]) => [schemes[scheme].label, size, kl]);
    tooltip.show(
      buttons[index],
      h("div", { class: "wb-name" }, cell.name),
      h("div", { class: "wb-muted" }, cell.shape + (cell.experts ? ". Click to open." : "")),
      table(["", "size", figure], rows, chosen),
    );
  }

  function step(event, index) {
    const move = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] }[event.key];
    if (event.key === "Escape") describe(null);
    if (move || event.key === "Enter" || event.key === " ") event.stopPropagation(); // Else the notebook acts on it.
    if (!move) return;
    event.preventDefault();
    const { cells, roles, blocks } = model.get("catalogue");
    let [row, block] = [cells[index].row + move[0], (cells[index].block ?? 0) + move[1]];
    for (; row >= 0 && row < roles.length && block >= 0 && block < blocks; row += move[0], block += move[1]) {
      const next = cells.findIndex((cell) => cell.row === row && (cell.block ?? block) === block);
      if (next >= 0) return buttons[next].focus();
    }
  }

  function focused(index) {
    buttons[entry].tabIndex = -1;
    buttons[(entry = index)].tabIndex = 0;
    if (buttons[index].matches(":focus-visible")) describe(index);
  }

  function build() {
    const { cells, roles, blocks } = model.get("catalogue");
    const hadFocus = node.contains(document.activeElement);
    entry = Math.min(entry, cells.length - 1);
    looks = [];
    buttons = cells.map((cell, index) =>
      h("button", {
        class: "wb-cell",
        style: `grid-area:${cell.row + 1}/${cell.block === null ? "2/auto/-1" : cell.block + 2}`,
        tabindex: index === entry ? 0 : -1,
        "data-layer": cell.layer,
        "data-lm-suppress-shortcuts": "true",
        onclick: (event) => model.send({ kind: event.shiftKey ? "explain" : "cell", layer: cell.layer }),
        onmousedown: (event) => {
          if (!event.shiftKey) return;
          event.stopPropagation(); // Else the notebook extends its selection of cells,
          event.preventDefault(); // and the browser its selection of text.
        },
        onpointerenter: () => describe(index),
        onfocus: () => focused(index),
        onblur: () => described === index && describe(null),
        onkeydown: (event) => step(event, index),
      }),
    );
    node.style.setProperty("--wb-columns", blocks);
    node.replaceChildren(
      ...roles.map((role, row) => h("span", { class: "wb-role", style: `grid-area:${row + 1}/1` }, role)),
      ...buttons,
      h("span", { class: "wb-role wb-muted", style: `grid-area:${roles.length + 1}/1` }, "block"),
      ...axisNumbers(blocks, roles.length + 1),
    );
    if (hadFocus) buttons[entry].focus({ preventScroll: true });
  }

  function paint() {
    const { cells, schemes } = model.get("catalogue");
    const { chosen, pinned, moved, changed, colour, why } = model.get("scene");
    cells.forEach((cell, i) => {
      const [button, scheme] = [buttons[i], schemes[chosen[cell.decision]]];
      const look = [scheme.label, colour, pinned[cell.decision], moved[cell.decision], changed[cell.decision], cell.decision === why?.decision].join();
      if (look === looks[i]) return; // A touched cell is laid out again, and a move changes few.
      looks[i] = look;
      [button.style.backgroundColor, button.style.color] = colour === "bits" ? scheme.colours : cell.heat;
      button.textContent = scheme.bits;
      button.ariaLabel = `${cell.name}, ${scheme.label}${pinned[cell.decision] ? ", pinned" : ""}`;
      button.classList.toggle("wb-pinned", pinned[cell.decision]);
      button.classList.toggle("wb-paid", moved[cell.decision] < 0);
      button.classList.toggle("wb-gained", moved[cell.decision] > 0);
      button.classList.toggle("wb-changed", changed[cell.decision]);
      button.classList.toggle("wb-selected", cell.decision === why?.decision);
    });
    if (described !== null) describe(described);
  }

  function fit() {
    node.classList.remove("wb-narrow");
    const widths = buttons.slice(0, 6).map((button) => button.offsetWidth);
    node.classList.toggle("wb-narrow", Math.min(...widths) < 16);
  }

  node.addEventListener("pointerleave", () => describe(null));
  return { node, build, paint, fit };
}

function legend({ schemes, heat }, { colour, chosen, moved, changed, price }) {
  const key = (style, words, mark = "") => h("span", { class: "wb-key" }, h("i", { class: `wb-cell ${mark}`, style }), words);
  const used = new Map([...new Set(chosen)].sort((a, b) => a - b).map((i) => [schemes[i].bits, schemes[i].colours[0]]));
  const scale = h("i", { class: "wb-scale", style: `background:linear-gradient(to right,${heat.colours})` });
  return [
    colour === "bits"
      ? [...used].map(([bits, background]) => key(`background:${background}`, `${bits}-bit`))
      : h("span", { class: "wb-key" }, `${heat.label} ${heat.low} or less`, scale, heat.high),
    price && key("", "pinned", "wb-pinned"),
    moved.includes(-1) && key("", "gave up bytes", "wb-paid"),
    moved.includes(1) && key("", "gained bytes", "wb-gained"),
    changed.includes(true) && key("", "changed by refining", "wb-changed"),
  ];
}

function experts({ title, roles, cells, ids, tokens, caption }, tooltip) {
  const most = Math.max(1, ...tokens);
  const hover = (column, ...lines) => ({
    onpointerenter: ({ target }) =>
      tooltip.show(target, ...lines, h("div", {}, `${tokens[column].toLocaleString("en")} calibration tokens`)),
    onpointerleave: tooltip.hide,
  });
  const name = (text) => h("div", { class: "wb-name" }, text);
  const grid = h(
    "div",
    { class: `wb-grid wb-experts ${ids.length > 128 ? "wb-packed" : ""}`, style: `--wb-columns:${ids.length}` },
    [...roles, "tokens", "expert"].map((role, row) => h("span", { class: "wb-role", style: `grid-area:${row + 1}/1` }, role)),
    cells.map(([row, column, colour, layer, kl]) =>
      h("i", {
        class: "wb-expert",
        style: `grid-area:${row + 1}/${column + 2};background:${colour}`,
        ...hover(column, name(layer), h("div", {}, kl)),
      }),
    ),
    tokens.map((count, column) =>
      h("i", {
        class: count ? "wb-tokens" : "wb-tokens wb-unreached",
        style: `grid-area:${roles.length + 1}/${column + 2};--wb-share:${(100 * count) / most}%`,
        ...hover(column, name(`expert ${ids[column]}`)),
      }),
    ),
    axisNumbers(ids.length, roles.length + 2, (i) => ids[i]),
  );
  return [h("h4", {}, title), grid, h("div", { class: "wb-muted" }, caption)];
}

function frontier({ uniform, unit, figure }, { curve, current, measured, others }, width, onPick) {
  const [height, left, right, top, bottom] = [others.length ? 300 : 236, 62, 18, 8, 36];
  const points = [...curve.map(([bytes, kl]) => ({ bytes, kl })), ...uniform, ...measured, ...others, current].filter((p) => p.kl > 0);
  if (!points.length) return h("div", { class: "wb-muted" }, "Nothing is quantized.");
  const sizes = [current.bytes, ...points.map((point) => point.bytes)];
  const span = Math.max(...sizes) - Math.min(...sizes) || sizes[0] / 10;
  const [xLow, xHigh] = [Math.min(...sizes) - 0.04 * span, Math.max(...sizes) + 0.04 * span];
  const logs = points.map((point) => Math.log10(point.kl));
  const [yLow, yHigh] = [Math.min(...logs) - 0.1, Math.max(...logs) + 0.3];
  const x = (bytes) => left + ((bytes - xLow) / (xHigh - xLow)) * (width - left - right);
  const y = (kl) => top + ((yHigh - Math.max(Math.log10(Math.max(kl, 1e-300)), yLow)) / (yHigh - yLow)) * (height - top - bottom);

  const axes = [];
  const step = roundStep((xHigh - xLow) / (width / 70));
  for (let bytes = Math.ceil(xLow / step) * step; bytes <= xHigh; bytes += step) {
    axes.push(s("line", { class: "wb-rule", x1: x(bytes), x2: x(bytes), y1: top, y2: height - bottom }));
    axes.push(s("text", { x: x(bytes), y: height - bottom + 15, "text-anchor": "middle" }, short(bytes / unit.bytes)));
  }
  const factors = yHigh - yLow > 2.2 ? [1] : [1, 2, 5];
  for (let power = Math.floor(yLow); power <= yHigh; power++) {
    for (const kl of factors.map((factor) => factor * 10 ** power).filter((kl) => kl >= 10 ** yLow && kl <= 10 ** yHigh)) {
      axes.push(s("line", { class: "wb-rule", x1: left, x2: width - right, y1: y(kl), y2: y(kl) }));
      axes.push(s("text", { x: left - 6, y: y(kl) + 4, "text-anchor": "end" }, kl < 1e-4 ? kl.toExponential(0) : short(kl)));
    }
  }
  axes.push(s("text", { x: (left + width - right) / 2, y: height - 4, "text-anchor": "middle" }, `size, ${unit.name}`));
  const upright = `translate(11 ${(top + height - bottom) / 2}) rotate(-90)`;
  axes.push(s("text", { transform: upright, "text-anchor": "middle" }, figure));

  const reach = (point, kind) =>
    s("line", { class: kind, x1: x(point.bytes), x2: x(point.bytes), y1: y(point.low), y2: y(point.high) });
  const shapes = {
    "wb-uniform": (cx, cy) => s("rect", { class: "wb-uniform", x: cx - 4, y: cy - 4, width: 8, height: 8 }),
    "wb-current": (cx, cy) => s("circle", { class: "wb-current", cx, cy, r: 6 }),
    "wb-other": (cx, cy) => s("path", { class: "wb-other", d: `M${cx - 5} ${cy}l5 -5l5 5l-5 5z` }),
    "wb-measured": (cx, cy) => s("path", { class: "wb-measured", d: `M${cx - 4} ${cy - 4}l8 8m0 -8l-8 8` }),
  };
  const mark = (point, kind) => [reach(point, kind), shapes[kind](x(point.bytes), y(point.kl))];
  const taken = [current, ...uniform, ...others].map((point) => [x(point.bytes) - 5, y(point.kl) + 5, 10]);
  function named(point, name, isFile) {
    const words = name.length > 24 ? `${name.slice(0, 11)}…${name.slice(-12)}` : name;
    const [cx, cy, length] = [x(point.bytes), y(point.kl), 6 * words.length];
    // Above and to the right is clear of a falling curve.
    const places = (isFile ? [4, -4, 11, -16, 22, -28] : [-4, 8]).flatMap((down) => [[cx + 8, cy + down], [cx - 8 - length, cy + down]]);
    const isFree = ([px, py]) =>
      px > left && px + length < width && py > top + 8 && py < height - bottom &&
      taken.every(([tx, ty, span]) => px > tx + span || px + length < tx || Math.abs(py - ty) > 11);
    const free = places.find(isFree);
    if (!free && !isFile && others.length) return s("g", {}); // The files' names come first.
    const [px, py] = free ?? places[cx > width / 2 ? 1 : 0];
    taken.push([px, py, length]);
    const toLeft = px < cx;
    const edge = toLeft ? cx - 8 : px;
    const leader = Math.abs(py - cy - 4) > 8 ? [s("line", { class: "wb-leader", x1: cx, y1: cy, x2: edge, y2: py - 4 })] : [];
    return s("g", { class: isFile && "wb-file" }, ...leader, s("text", { x: edge, y: py, "text-anchor": toLeft && "end" }, words, s("title", {}, name)));
  }
  const keys = [["wb-current", "this recipe"], ["wb-uniform", "uniform"], ...(measured.length ? [["wb-measured", "measured"]] : [])];
  if (others.length) keys.push(["wb-other", "on other text"]);

  function pick(event) {
    const share = (event.clientX - event.currentTarget.getBoundingClientRect().left - left) / (width - left - right);
    onPick(Math.round(Math.max(xLow + share * (xHigh - xLow), curve[0]?.[0] ?? 0)));
  }

  return s(
    "svg",
    { width, height, role: "img", "aria-label": `${figure} against size`, onclick: pick },
    axes,
    s("polyline", { class: "wb-curve", points: curve.map(([bytes, kl]) => `${x(bytes)},${y(kl)}`).join(" ") }),
    others.map((point) => [...mark(point, "wb-other"), named(point, point.name, true)]),
    uniform.filter((point) => point.kl > 0).map((point) => [...mark(point, "wb-uniform"), named(point, point.name.replace("uniform ", ""))]),
    mark(current, "wb-current"),
    measured.map((point) => mark(point, "wb-measured")),
    keys.map(([kind, words], i) => [
      shapes[kind](width - 96, top + 12 + 17 * i),
      s("text", { x: width - 84, y: top + 16 + 17 * i }, words),
    ]),
  );
}

function whyPanel(why, send) {
  const heading = h("h4", {}, "Why this width?");
  if (!why) return [heading, h("div", { class: "wb-muted" }, "Click a cell to set its gain a byte against the budget's cut-off.")];
  const pin = (bits) =>
    h(
      "button",
      {
        class: "wb-button",
        "aria-pressed": String(bits === why.pin),
        "data-bits": bits,
        "data-lm-suppress-shortcuts": "true",
        onkeydown: (event) => ["Enter", " "].includes(event.key) && event.stopPropagation(), // Else the notebook acts on it.
        onclick: () => send({ kind: bits === why.pin ? "unpin" : "pin", layer: why.layer, bits }),
      },
      typeof bits === "string" ? bits.toUpperCase() : `${bits} bits`,
    );
  return [
    heading,
    h("div", { class: "wb-name" }, why.title),
    h("div", {}, why.reason),
    h("div", { class: "wb-scroll" }, table(why.header, why.rows, why.chosen)),
    h("div", { class: "wb-pins" }, "Pin at", [...why.widths, ...why.types].map(pin)),
  ];
}

function explanationPanel(layer, found) {
  if (!layer) return [];
  const heading = h("h4", {}, "What carries its KL?", h("span", { class: "wb-muted" }, layer));
  if (!found) return [heading, h("div", { class: "wb-muted" }, "Reading the layer…")];
  const tables = found.tables.map(({ title, header, rows, words }) =>
    h("div", { class: words > 0 && "wb-wide" }, h("div", { class: "wb-name" }, title), table(header, rows, -1, words)),
  );
  const notes = found.notes.map((note) => h("div", { class: "wb-muted" }, note));
  return [heading, h("div", {}, found.summary), h("div", { class: "wb-tables" }, tables), notes];
}

function pricePanel(price) {
  if (!price) return [];
  const more = price.more > 0 && h("div", { class: "wb-muted" }, `and ${price.more} more`);
  const moves = price.rows.length > 0 && h("div", { class: "wb-scroll" }, table(price.header, price.rows, -1, 2), more);
  return [h("h4", {}, "The price of the pins"), h("div", {}, price.summary), moves];
}

// After a reload JupyterLab no longer knows which output the kernel's updates are for, so the picture is put in here.
function keepStill(model) {
  const still = model.get("still");
  for (const { outputs } of (still.metadata && model.widget_manager?.context?.model?.cells) || []) {
    for (let i = 0; i < (outputs?.length ?? 0); i++) {
      const { metadata, data } = outputs.get(i);
      const isOurs = metadata.workbench_still === still.metadata.workbench_still;
      if (isOurs && ["image/png", "text/html"].some((kind) => data[kind] !== still.data[kind])) outputs.set(i, still);
    }
  }
}

function render({ model, el }) {
  const root = h("div", { class: "wb-board tex2jax_ignore mathjax_ignore" });
  const tooltip = createTooltip(root);
  const map = createMap(model, tooltip);
  const part = (name) => h("div", { class: `wb-${name}` });
  const [keys, message, opened, chart, why, price, explained, notes] =
    ["keys", "message", "opened", "chart", "why", "price", "explained", "notes"].map(part);
  message.role = "status";
  const title = h("span");
  const plot = h("div", {}, h("h4", {}, title, h("span", { class: "wb-muted" }, "Click to set the budget.")), chart);
  const code = h("code");
  const line = h("details", { class: "wb-code" }, h("summary", {}, "This state in Python"), code);
  root.append(map.node, keys, message, opened, h("div", { class: "wb-panels" }, plot, why), price, explained, notes, line, tooltip.node);
  el.append(root);

  const replace = (node, children) => fill((node.replaceChildren(), node), {}, [children]);
  const send = (event) => model.send(event);
  let built = null;
  const explanations = new Map(); // By layer. They come as messages, so that a saved notebook never holds their text.
  let asked = null;

  function drawExplanation() {
    const layer = model.get("scene").why?.explained;
    if (layer && layer !== asked && !explanations.has(layer)) send({ kind: "details", layer: (asked = layer) });
    replace(explained, explanationPanel(layer, explanations.get(layer)));
  }

  function onExplanation(found) {
    explanations.set(found.layer, found);
    drawExplanation();
  }

  function drawChart() {
    const pick = (bytes) => send({ kind: "budget", bytes });
    replace(chart, frontier(model.get("catalogue"), model.get("scene"), chart.clientWidth || 440, pick));
  }

  function draw() {
    const [catalogue, scene] = [model.get("catalogue"), model.get("scene")];
    if (built !== catalogue) {
      built = catalogue;
      map.build();
      map.fit();
    }
    map.paint();
    root.classList.toggle("wb-waiting", scene.busy);
    replace(keys, legend(catalogue, scene));
    message.className = `wb-message ${scene.message?.text ? `wb-${scene.message.kind}` : "wb-muted"}`;
    replace(message, h("span", {}, scene.message?.text || scene.hint));
    title.textContent = catalogue.title;
    replace(opened, scene.why?.experts ? experts(scene.why.experts, tooltip) : []);
    const focused = why.contains(document.activeElement) && document.activeElement.dataset.bits;
    replace(why, whyPanel(scene.why, send));
    if (focused) why.querySelector(`[data-bits="${focused}"]`)?.focus({ preventScroll: true });
    drawExplanation();
    const row = why.querySelector(".wb-chosen");
    row?.closest(".wb-scroll").scrollTo(0, row.offsetTop - 4 * row.offsetHeight);
    replace(price, pricePanel(scene.price));
    replace(notes, scene.notes.map((note) => h("div", { class: "wb-muted" }, note)));
    code.textContent = scene.code;
    drawChart();
  }

  let width = 0;
  const resized = new ResizeObserver(() => {
    if (width === root.clientWidth) return;
    width = root.clientWidth;
    map.fit();
    drawChart();
  });
  resized.observe(root);
  model.on("change:scene", draw);
  model.on("change:catalogue", draw);
  model.on("msg:custom", onExplanation);
  const onStill = () => keepStill(model);
  model.on("change:still", onStill);
  draw();
  setTimeout(onStill);
  return () => {
    resized.disconnect();
    model.off("change:still", onStill);
    model.off("change:scene", draw);
    model.off("change:catalogue", draw);
    model.off("msg:custom", onExplanation);
  };
}

export default { render };
