// Has a node check the model as the form has it: on a click, and whenever the source or the revision changes.

const button = document.getElementById("ask");

function ask() {
  const detail = { url: button.dataset.url, options: { method: "POST", body: new FormData(button.form) } };
  document.getElementById("check").dispatchEvent(new CustomEvent("load-region", { bubbles: true, detail }));
}

button?.addEventListener("click", ask);
button?.form.addEventListener("change", ({ target }) => {
  if (["source", "revision"].includes(target.name) && button.form.elements.source.value) ask();
});
