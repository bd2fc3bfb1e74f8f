// Puts a column's place into the prompt, where the cursor is.

document.addEventListener("click", ({ target }) => {
  if (!target.matches("[data-place]")) return;
  const prompt = target.form.elements.prompt;
  prompt.setRangeText(target.textContent, prompt.selectionStart, prompt.selectionEnd, "end");
  prompt.focus();
});
