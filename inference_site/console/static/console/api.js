// Lets a page call the API as any app does, with a short-lived token for its user's own key.

export async function authorization() {
  const field = document.querySelector("[data-token-url]");
  const response = await fetch(field.dataset.tokenUrl, { method: "POST", headers: { "X-CSRFToken": field.value } });
  if (!response.ok || response.redirected) throw new Error("Your session is over. Reload the page to log in again.");
  return `Bearer ${(await response.json()).token}`;
}

// Names a field or a flag by the control that sets it.
function inLabels(message) {
  const label = (name) => document.querySelector(`[data-setting="${name}"]`)?.labels[0].textContent.trim();
  return message
    .replace("Send it completions", "Tick “Raw prompt”")
    .replace("send truncate_prompt_tokens: -1", "tick “Cut texts that are too long”")
    .replace(/ with --([a-z-]+)/, (_, flag) => ` with “${flag[0].toUpperCase()}${flag.slice(1).replaceAll("-", " ")}” on the model's page`)
    .replace(/^[a-z]+(?= must| is)|\b[a-z]+(?:_[a-z]+)+\b/g, (name) => (label(name) ? `“${label(name)}”` : name));
}

export function explain(status, text) {
  try {
    return inLabels(JSON.parse(text).error.message);
  } catch {
    return `The service answered with the status ${status}.`;
  }
}

// The payload of each event of a stream.
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection broke before the answer was whole.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((one) => one.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
