// Lists the conversations, and lets the user find, rename, delete, export and import them.

import { announce, byId, element, fromTemplate, setText } from "./dom.js";
import { notifyOfError } from "./notices.js";
import { ask } from "./question.js";

const narrow = matchMedia("(max-width: 48rem)"); // as in layout.css, where the sidebar then covers the chat

export class Sidebar {
  #rows = new Map(); // the parts of each conversation's row, by its id
  #current = null;
  #library;

  constructor(library) {
    this.#library = library;
    library.addEventListener("list", () => this.#showRows());
    byId("search").oninput = () => this.#showRows();
    byId("export").onclick = () => this.#export().catch(notifyOfError);
    byId("import").onclick = () => byId("import-file").click();
    byId("import-file").onchange = (event) => this.#import(event.target).catch(notifyOfError);

    byId("toggle-sidebar").onclick = () => this.#toggle();
    byId("close-sidebar").onclick = byId("scrim").onclick = () => this.uncover();
    byId("sidebar").onclick = (event) => {
      if (event.target.closest("a")) this.uncover();
    };
    narrow.onchange = () => this.#setOpen(!narrow.matches);
    narrow.onchange();
  }

  markCurrent(id) {
    this.#current = id;
    this.#showRows();
  }

  search() {
    this.#setOpen(true);
    byId("search").select();
  }

  /** Close the sidebar if it covers the chat, and tell whether it did. */
  uncover() {
    if (!byId("chat").inert) return false;
    this.#setOpen(false);
    byId("toggle-sidebar").focus();
    return true;
  }

  #toggle() {
    this.#setOpen(!document.body.classList.contains("sidebar-open"));
    if (narrow.matches) byId("close-sidebar").focus();
  }

  #setOpen(open) {
    document.body.classList.toggle("sidebar-open", open);
    byId("toggle-sidebar").ariaExpanded = String(open);
    byId("chat").inert = open && narrow.matches;
  }

  #showRows() {
    const query = byId("search").value.trim().toLowerCase();
    const headers = this.#library.headers.filter(({ title }) => title.toLowerCase().includes(query));
    const list = byId("conversations");
    const rows = new Map(headers.map(({ id }) => [id, this.#rows.get(id) ?? this.#newRow(id)]));
    for (const [id, row] of this.#rows) {
      if (!rows.has(id)) row.root.remove();
    }
    this.#rows = rows;
    headers.forEach(({ id, title, updated }, index) => {
      const row = rows.get(id);
      setText(row.link, title);
      row.link.title = `${title}\n${new Date(updated).toLocaleString()}`;
      row.link.ariaCurrent = id === this.#current ? "page" : null;
      row.rename.ariaLabel = `Rename ${title}`;
      row.remove.ariaLabel = `Delete ${title}`;
      // A row that is moved loses the focus, so move only those that are out of place.
      if (list.children[index] !== row.root) list.insertBefore(row.root, list.children[index] ?? null);
    });
    setText(
      byId("no-conversations"),
      headers.length ? "" : query ? "No title matches." : "No conversations yet.",
    );
  }

  #newRow(id) {
    const row = fromTemplate("row-template");
    row.link.href = `#${id}`;
    row.rename.onclick = async () => {
      const input = { value: row.link.textContent, ariaLabel: "Title" };
      const title = await ask({ title: "Rename the conversation", action: "Rename", input });
      if (title) this.#library.rename(id, title);
    };
    row.remove.onclick = async () => {
      const text = `“${row.link.textContent}” will be gone for good.`;
      if ((await ask({ title: "Delete the conversation?", text, action: "Delete" })) === null) return;
      byId("new-chat").focus();
      await this.#library.remove(id).catch(notifyOfError);
    };
    return row;
  }

  async #export() {
    const href = URL.createObjectURL(new Blob([await this.#library.export()], { type: "application/json" }));
    element("a", { href, download: `tritspec-chats-${new Date().toISOString().slice(0, 10)}.json` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000); // a browser may first ask where to save it
  }

  async #import(input) {
    const text = await input.files[0].text();
    input.value = ""; // so that the same file can be chosen again
    await this.#library.import(text);
    announce("Imported");
  }
}
