// Hands over the files that are chosen in an input of our own.

export function whenChosen(input, take) {
  const chosen = (event) => {
    event.stopImmediatePropagation(); // Unfold listens to every file input, and throws unless it is in its own widget
    const files = [...input.files];
    input.value = ""; // so that the same file can be chosen again
    take(files);
  };
  input.addEventListener("change", chosen, { capture: true });
}
