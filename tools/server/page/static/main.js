// Starts the page, and turns what the user does into changes of the current conversation.

import { answer } from "./data/answer.js";
import { fetchModel } from "./data/api.js";
import { Library } from "./data/library.js";
import { settings } from "./data/settings.js";
import { Composer } from "./views/composer.js";
import { announce, byId, isComposing, setText } from "./views/dom.js";
import { notify, notifyOfError, notifyOfStorage, sentence } from "./views/notices.js";
import { ask } from "./views/question.js";
import { wireSettingsDialog } from "./views/settings-dialog.js";
import { Sidebar } from "./views/sidebar.js";
import { Transcript } from "./views/transcript.js";

// The browser often shares its cores with the model, so each frame that it draws costs tokens.
const FRAME_MILLISECONDS = 100;

const library = new Library();
const sidebar = new Sidebar(library);
const composer = new Composer({ send, stop, editLast });
const transcript = new Transcript({ edit, regenerate, carryOn, choose, retry });

let current = library.create();
let model = null;
let renderTimer = null;
let renderedAt = -Infinity;

// What the user can do

function send(content) {
  const message = current.write({ role: "user", content, parent: current.branch().at(-1)?.id ?? null });
  history.replaceState(null, "", `#${current.id}`);
  sidebar.markCurrent(current.id);
  run(message.id);
}

function stop() {
  current.answering?.stop();
}

function edit({ role, parent, reasoning }, content) {
  const message = current.write({ role, parent, reasoning, content });
  if (role === "user") run(message.id);
  else composer.focus();
}

function editLast() {
  const last = current.branch().findLast((message) => message.role === "user");
  if (last && !current.answering) transcript.viewOf(last).startEditing();
}

function regenerate(message) {
  run(message.parent);
}

function carryOn(message) {
  run(message.parent, message);
}

function retry() {
  const { parent, start } = current.failure ?? { parent: current.branch().at(-1).id };
  run(parent, start);
}

function choose(message, button) {
  current.choose(message);
  render();
  transcript.viewOf(message).focusVersionButton(button);
}

async function run(parent, start = null) {
  const conversation = current;
  if (conversation.answering) return;
  const answering = answer(conversation, parent, start);
  render();
  transcript.follow();
  composer.focus();
  announce("Answering");

  const message = await answering;
  if (conversation !== current) return;
  render();
  // A screen reader hears the answer once, whole, and not token by token.
  if (message) transcript.viewOf(message)?.spokenText().then(announce);
  if (message && message.model !== model?.id) loadModel();
  if (conversation.failure?.error.status === 401 && (await askForKey())) retry();
}

// The server

async function loadModel() {
  try {
    model = await fetchModel();
    notify("server", null);
    renderSoon();
  } catch (error) {
    if (error.status !== 401) notify("server", sentence(error.message));
    else if (await askForKey()) await loadModel();
  }
}

/** Ask for the API key, and tell whether one was given. */
async function askForKey() {
  const text = settings.get("api_key")
    ? "The server did not accept the key. Enter another."
    : "This server needs an API key. It will be kept in this browser.";
  const { type, pattern, title, autocomplete } = byId("api-key");
  const input = { type, pattern, title, autocomplete, ariaLabel: "API key" };
  const key = await ask({ title: "Enter the API key", text, action: "Use this key", input });
  if (key) settings.set("api_key", key);
  return Boolean(key);
}

// The screen

/** Show the conversation that the address names, or a new one. */
async function navigate() {
  const id = location.hash.slice(1);
  let conversation = null;
  notify("error", null);
  try {
    conversation = id ? await library.open(id) : null;
  } catch (error) {
    notifyOfError(error);
  }
  if (id !== location.hash.slice(1)) return; // the user has moved on meanwhile
  current = conversation ?? library.create();
  sidebar.markCurrent(current.id);
  render();
  transcript.follow();
  composer.focus();
}

function render() {
  clearTimeout(renderTimer);
  renderTimer = null;
  renderedAt = performance.now();
  const coloured = settings.get("colour") === "on";
  const { title } = current.header;
  setText(document.querySelector("title"), title ? `${title} · tritspec` : "tritspec");
  document.documentElement.dataset.theme = settings.get("theme");
  byId("colour").ariaPressed = String(coloured);
  setText(byId("model"), model?.id.split("/").at(-1) ?? "tritspec");
  transcript.show(current, { coloured, context: model?.max_model_len });
  composer.show(library.has(current.id) ? current.id : "", current.answering !== null);
  notifyOfStorage(library, settings);
}

function renderSoon() {
  renderTimer ??= setTimeout(render, Math.max(0, renderedAt + FRAME_MILLISECONDS - performance.now()));
}

function onKey(event) {
  if (isComposing(event) || document.querySelector("dialog[open]")) return;
  const letter = event.ctrlKey || event.metaKey ? event.key.toLowerCase() : null;
  if (letter === "o" && event.shiftKey) {
    event.preventDefault();
    byId("new-chat").click();
  } else if (letter === "k" && !event.shiftKey) {
    event.preventDefault();
    sidebar.search();
  } else if (event.key === "Escape" && !sidebar.uncover()) {
    stop();
  }
}

wireSettingsDialog();
byId("colour").onclick = () => settings.set("colour", settings.get("colour") ? "" : "on");
byId("new-chat").addEventListener("click", () => composer.focus());
settings.addEventListener("change", renderSoon);
library.addEventListener("change", renderSoon);
library.addEventListener("list", () => {
  const isDeleted = current.header.title !== "" && !library.has(current.id);
  if (isDeleted) location.replace("#");
});
addEventListener("keydown", onKey);
addEventListener("hashchange", navigate);
addEventListener("beforeunload", (event) => {
  library.flush();
  if (library.atRisk) event.preventDefault();
});
// A phone closes a tab with no other event than this.
document.addEventListener("visibilitychange", () => library.flush());

await library.load();
await navigate();
byId("chat").ariaBusy = "false";
await loadModel();
