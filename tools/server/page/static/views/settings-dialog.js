// Runs the dialog of settings. Each field's name is that of its setting.

import { settings } from "../data/settings.js";
import { byId } from "./dom.js";

export function wireSettingsDialog() {
  const dialog = byId("settings");
  const form = dialog.querySelector("form");
  const fields = [...form.elements].filter((field) => field.name);
  let before = [];

  byId("open-settings").onclick = () => {
    before = fields.map((field) => (field.value = settings.get(field.name)));
    dialog.showModal();
  };
  byId("cancel-settings").onclick = () => dialog.close();
  byId("clear-sampling").onclick = () => {
    for (const field of byId("sampling").elements) field.value = "";
  };
  form.onsubmit = () => {
    fields.forEach((field, index) => {
      // Another tab may have changed the others meanwhile.
      if (field.value !== before[index]) settings.set(field.name, field.value.trim());
    });
  };
}
