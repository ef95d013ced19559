// Makes and finds elements. A string only ever becomes a text node.

const ANNOUNCED_MILLISECONDS = 5000; // after which a search of the page no longer finds an answer twice

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, children = []) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) made.append(child);
  return made;
}

/** Copy a template, and return its `root` together with each element that has a `data-part`, by that name. */
export function fromTemplate(id) {
  const root = byId(id).content.firstElementChild.cloneNode(true);
  const parts = Array.from(root.querySelectorAll("[data-part]"), (part) => [part.dataset.part, part]);
  return { root, ...Object.fromEntries(parts) };
}

/** Set an element's text only if it differs, so that a selection survives and nothing is announced twice. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/** Have a screen reader say the text. */
export function announce(text) {
  const said = element("p", {}, [text]);
  byId("announcer").replaceChildren(said);
  setTimeout(() => said.remove(), ANNOUNCED_MILLISECONDS);
}

export const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;

/** Tell whether a key belongs to an input method. Safari ends the composition before the key that ends it. */
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

/** Submit a text area's form on Enter. On a touch screen, which has no Shift+Enter, Enter breaks the line. */
export function submitOnEnter(area) {
  area.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
    if (isTouchScreen() && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    area.form.requestSubmit();
  });
}

/** Make a text area as tall as its text, up to its max-height. */
export function fitHeight(area) {
  area.style.height = "auto";
  area.style.height = `${area.scrollHeight}px`;
}
