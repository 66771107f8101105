// The budget slider. It reports only what the user does, so a new range or value from Python never comes back as a move.

function render({ model, el }) {
  const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
  const label = make("span");
  const range = make("input", { type: "range", ariaLabel: "Budget" });
  const typed = make("input", { type: "number", ariaLabel: "Budget as a number", step: "any" });
  el.classList.add("wb-budget");
  el.append(label, range, typed);

  let entered = null; // What the number box held when it was last sent or set.
  let gesture = null; // All moves of one drag, or of one held key, are one step to undo.
  let [held, awaited, waiting] = [false, null, false];
  const begin = () => (gesture = String(Math.random()));

  function send(value) {
    [awaited, waiting] = [String(Math.random()), false];
    model.send({ value: Number(value), gesture, move: awaited });
  }

  function show() {
    const { name, low, high, value, digits, disabled, answered } = model.get("shown");
    if (value === undefined) return; // On a busy machine the widget can be drawn before its first value arrives.
    if (answered === awaited) awaited = null;
    if (waiting && !awaited) send(range.value);
    range.disabled = typed.disabled = disabled;
    if (disabled) held = false;
    if (held || awaited) return;
    label.textContent = `Budget, ${name}`;
    Object.assign(range, { min: low, max: high, step: 10 ** -digits });
    range.value = value;
    typed.value = entered = value.toFixed(digits);
  }

  function release() {
    held = false;
    if (waiting) send(range.value); // At once, so that it comes before any cell that is run next.
    show();
  }

  range.addEventListener("pointerdown", () => (begin(), (held = true)));
  range.addEventListener("keydown", (event) => event.repeat || begin());
  range.addEventListener("input", () => {
    typed.value = Number(range.value).toFixed(model.get("shown").digits);
    if (awaited) waiting = true; // One move at a time, so that a slow solve builds no queue.
    else send(range.value);
  });
  for (const ending of ["pointerup", "pointercancel", "keyup", "blur"]) range.addEventListener(ending, release);
  function enter() {
    if (typed.value === "") return show();
    if (typed.value === entered) return; // Enter and the change that follows it are one step.
    begin();
    send((entered = typed.value));
  }
  typed.addEventListener("input", () => (entered = null));
  typed.addEventListener("change", enter);
  typed.addEventListener("keydown", (event) => event.key === "Enter" && (event.stopPropagation(), enter()));
  for (const input of [range, typed]) input.dataset.lmSuppressShortcuts = "true";

  model.on("change:shown", show);
  show();
  return () => model.off("change:shown", show);
}

export default { render };
