// A chat over /v1/chat/completions, or a raw prompt over /v1/completions. Stopping hangs up, as an app would.

import { authorization, events, explain } from "./api.js";
import { whenChosen } from "./files.js";
import { Turn, element } from "./turns.js";

const form = document.getElementById("playground");
const ui = form.elements;
const [setup, problem, chips] = ["setup", "problem", "attached"].map((id) => document.getElementById(id));
const { models, body: opened, media, most_bytes: mostBytes } = JSON.parse(setup.textContent);
const settings = [...form.querySelectorAll("[data-setting]")];

const RAW_MAX_TOKENS = 16; // the default of /v1/completions

const history = []; // each a message, with the turn that shows it
const attached = new Map(); // parts of the next message, by their chips
let running = null;

function complain(message = "") {
  [problem.textContent, problem.hidden] = [message, !message];
}

function push(message) {
  history.push({ message, turn: new Turn(message) });
  return history.at(-1);
}

function truncate(length) {
  for (const { turn } of history.splice(length)) turn.node.remove();
}

function clear() {
  truncate(0);
  complain();
  update();
}

function update() {
  const model = models[ui.model.value];
  ui.files.accept = ["image", "video"].filter((kind) => model.media[kind]).map((kind) => `${kind}/*`).join();
  ui.attach.hidden = !ui.files.accept || ui.raw.checked;
  ui.system.disabled = ui.raw.checked;
  [ui.send.hidden, ui.stop.hidden] = [Boolean(running), !running];
  ui.clear.disabled = ui.again.disabled = Boolean(running) || !history.length;
  ui.raw.disabled = Boolean(running);
  const defaults = { max_tokens: "no limit", ...model.defaults, ...(ui.raw.checked ? { max_tokens: RAW_MAX_TOKENS } : {}) };
  for (const input of settings) input.placeholder = defaults[input.dataset.setting] ?? input.placeholder;
}

function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(blob);
  });
}

async function attach(files) {
  complain();
  for (const file of files) {
    const kind = file.type.split("/")[0];
    if (ui.raw.checked) complain(`A raw prompt is only text, so ${file.name} wasn't attached.`);
    else if (!models[ui.model.value].media[kind]) complain(`This model doesn't take ${file.name}.`);
    else if (file.size > mostBytes) complain(`${file.name} has ${file.size} bytes, and the limit is ${mostBytes}.`);
    else {
      const chip = Object.assign(element("button", "c-button", file.name), { type: "button", title: "Remove" });
      attached.set(chip, { type: `${kind}_url`, [`${kind}_url`]: { url: await dataUrl(file) } });
      chips.append(chip);
    }
  }
}

// Throws what is wrong with the controls.
function chosenFields() {
  const invalid = settings.find((input) => !input.validity.valid);
  if (invalid) throw new Error(`${invalid.labels[0].textContent.trim()}: ${invalid.validationMessage}`);
  let other;
  try {
    other = JSON.parse(ui.other.value.trim() || "{}");
  } catch (error) {
    throw new Error(`Other fields: ${error.message}`);
  }
  if (other?.constructor !== Object) throw new Error("Other fields must be a JSON object.");
  const given = settings.filter((input) => input.value).map((input) => [input.dataset.setting, number(input.value)]);
  return { ...other, ...Object.fromEntries(given), model: ui.model.value };
}

// A seed may have more digits than a JavaScript number.
function number(text) {
  return /^-?\d{16,}$/.test(text) && JSON.rawJSON ? JSON.rawJSON(BigInt(text).toString()) : Number(text);
}

function call(fields, length, signal, credentials) {
  const messages = history.slice(0, length).map(({ message }) => message);
  const system = ui.system.value ? [{ role: "system", content: ui.system.value }] : [];
  const asked = ui.raw.checked ? { prompt: messages.at(-1).content } : { messages: [...system, ...messages] };
  const body = { ...fields, ...asked, stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  const headers = { Authorization: credentials, "Content-Type": "application/json" };
  return fetch(`/v1/${ui.raw.checked ? "" : "chat/"}completions`, { method: "POST", headers, body: JSON.stringify(body), signal });
}

// Why an answer ended by its length.
function limitOf({ model, max_tokens: most, max_completion_tokens: newer }, usage) {
  const { context, cap, defaults } = models[model];
  const asked = newer ?? most ?? (ui.raw.checked ? RAW_MAX_TOKENS : defaults.max_tokens);
  if ((context ?? Infinity) - usage.prompt_tokens <= Math.min(asked ?? Infinity, cap ?? Infinity)) return "cut off: the context is full";
  return usage.completion_tokens >= (asked ?? Infinity) ? "cut off at max tokens" : "cut off at the most tokens that the model or your key allows";
}

async function relay(response, began, fields) {
  const { message, turn } = push({ role: "assistant", content: "" });
  const href = form.dataset.requestUrl && `${form.dataset.requestUrl}${response.headers.get("X-Request-Id")}/change/`;
  let [first, facts, ending] = [null, [], "stopped"];
  try {
    for await (const { choices, usage } of events(response)) {
      const choice = choices.find(({ index }) => index === 0);
      const delta = choice?.delta ?? { content: choice?.text };
      turn.add(delta);
      message.content += delta.content ?? "";
      if (choice?.finish_reason) ending = choice.finish_reason === "length" ? limitOf(fields, usage) : "";
      const [now, tokens] = [performance.now(), usage?.completion_tokens];
      if (!tokens || !choice) continue;
      first ??= { at: now, tokens };
      const speed = tokens > first.tokens && now > first.at && ((tokens - first.tokens) * 1000) / (now - first.at);
      facts = [`${tokens} token${tokens === 1 ? "" : "s"}`, speed && `${speed.toFixed(1)} tokens/s`, `first token in ${Math.round(first.at - began)} ms`];
      turn.note(facts);
    }
  } finally {
    turn.note([...facts, ending], href);
  }
}

// Answers the first `length` messages. Any later ones go only once the request is accepted. False if it was refused.
async function answer(length = history.length) {
  complain();
  running = new AbortController();
  update();
  let accepted = false;
  try {
    const [fields, credentials] = [chosenFields(), await authorization()];
    const began = performance.now();
    const response = await call(fields, length, running.signal, credentials);
    if (!response.ok) throw new Error(explain(response.status, await response.text()));
    accepted = true;
    truncate(length);
    await relay(response, began, fields);
  } catch (error) {
    if (!running.signal.aborted) complain(error.message);
  }
  running = null;
  update();
  return accepted;
}

async function send() {
  const [text, parts, length] = [ui.message.value, [...attached], history.length];
  if (running) return;
  if (parts.length && ui.raw.checked) return complain("A raw prompt is only text. Remove what is attached, or untick “Raw prompt”.");
  if (!text && !parts.length) return history.at(-1)?.message.role !== "assistant" && length && answer();
  const content = [...parts.map(([, part]) => part), ...(text ? [{ type: "text", text }] : [])];
  push({ role: "user", content: parts.length ? content : text });
  ui.message.value = "";
  attached.clear();
  chips.replaceChildren();
  if (await answer()) return;
  truncate(length); // and hand the message back, to be mended
  ui.message.value ||= text;
  for (const [chip, part] of parts) attached.set(chips.appendChild(chip), part);
  update();
}

// A stored request's media belong to its own key, so their bytes are sent again.
async function open({ model, messages = [], prompt, max_completion_tokens: most, ...fields }) {
  if (Object.hasOwn(models, model)) ui.model.value = model;
  else if (model) complain(`${model} isn't ready, so another model is chosen.`);
  fields.max_tokens = most ?? fields.max_tokens;
  for (const input of settings) {
    input.value = fields[input.dataset.setting] ?? "";
    delete fields[input.dataset.setting];
  }
  if (Object.keys(fields).length) ui.other.value = JSON.stringify(fields, null, 1);
  const parts = messages.flatMap(({ content }) => (Array.isArray(content) ? content : []));
  for (const [index, part] of parts.filter(({ type }) => ["image_url", "video_url"].includes(type)).entries()) {
    if (!media[index]) continue;
    const given = part[part.type];
    part[part.type] = { ...(given.url ? given : {}), url: await dataUrl(await (await fetch(media[index])).blob()) };
  }
  if (messages[0]?.role === "system" && typeof messages[0].content === "string") ui.system.value = messages.shift().content;
  messages.forEach(push);
  if (prompt !== undefined) {
    ui.raw.checked = true;
    if (typeof prompt === "string") ui.message.value = prompt;
    else complain("That request had several prompts, or token ids. Replay it from its own page instead.");
  }
  update();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
ui.message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
ui.message.addEventListener("paste", ({ clipboardData }) => attach([...clipboardData.files]));
ui.attach.addEventListener("click", () => ui.files.click());
whenChosen(ui.files, attach);
chips.addEventListener("click", ({ target }) => attached.delete(target) && target.remove());
ui.stop.addEventListener("click", () => running.abort());
ui.again.addEventListener("click", () => answer(history.length - (history.length > 1 && history.at(-1).message.role === "assistant")));
ui.clear.addEventListener("click", clear);
ui.raw.addEventListener("click", (event) => {
  if (history.length && !confirm("Switching between a chat and a raw prompt clears the conversation. Go on?")) event.preventDefault();
});
ui.raw.addEventListener("change", clear);
ui.model.addEventListener("change", update);
update();
open(opened).catch((error) => complain(error.message));
