// Has a node check the model as the form has it: on a click, and whenever the source or the revision changes.

const button = document.getElementById("ask");

function ask() {
  const detail = { url: button.dataset.url, options: { method: "POST", body: new FormData(button.form) } };
  document.getElementById("check").dispatchEvent(new CustomEvent("load-region", { bubbles: true, detail }));
}

// An answer holds only for the settings that it was asked with. A new panel also drops one that is on its way.
function forget({ target }) {
  const panel = document.getElementById("check");
  if (!panel.turn || !button.dataset.fields.split(" ").includes(target.name)) return;
  const textContent = "The settings have changed since the last check.";
  panel.warning?.remove();
  panel.replaceWith(Object.assign(document.createElement("div"), { id: "check", className: "c-body c-muted", ariaLive: "polite", textContent }));
}

button?.addEventListener("click", ask);
button?.form.addEventListener("input", forget);
button?.form.addEventListener("change", ({ target }) => {
  if (["source", "revision"].includes(target.name) && button.form.elements.source.value) ask();
});
