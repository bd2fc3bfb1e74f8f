// Ranks texts against a query over /v1/rerank, or labels them over /classify. Whatever a user wrote is only set as text.

import { authorization, explain } from "./api.js";

const form = document.getElementById("ranking");
const ui = form.elements;
const byId = (id) => document.getElementById(id);
const { models, body: opened } = JSON.parse(byId("setup").textContent);
const ABOUT = {
  embed: "An embedding model. A score is the cosine of the text's vector and the query's.",
  score: "A reranker. It reads the query and each text together.",
  classify: "A classifier. It gives each text its likeliest label.",
};

let stored = null; // the texts of a stored request, which may have line breaks, until they are edited

const classifies = () => models[ui.model.value] === "classify";

function update() {
  byId("about").textContent = ABOUT[models[ui.model.value]];
  byId("action").textContent = classifies() ? "Classify" : "Rank";
  ui.query.disabled = classifies();
}

function complain(message = "") {
  Object.assign(byId("problem"), { textContent: message, hidden: !message });
}

function otherFields() {
  try {
    const fields = JSON.parse(ui.other.value.trim() || "{}");
    if (fields?.constructor === Object) return fields;
  } catch {}
  throw new Error("The other fields must be one JSON object.");
}

function addLine(index, text, result) {
  const line = byId("lines").insertRow();
  Object.assign(line.insertCell(), { className: "c-number c-muted", textContent: index + 1 });
  const cell = Object.assign(line.insertCell(), { className: "c-fill" });
  cell.append(Object.assign(document.createElement("div"), { className: "c-text", textContent: text }));
  Object.assign(line.insertCell(), { className: "c-number", textContent: result });
}

function show(answer, texts, milliseconds) {
  byId("lines").replaceChildren();
  for (const { index, relevance_score: score } of answer.results ?? []) addLine(index, texts[index], score.toPrecision(4));
  for (const { index, label, probs } of answer.data ?? []) {
    addLine(index, texts[index], `${label} · ${Math.max(...probs).toPrecision(4)}`);
  }
  byId("measure").textContent = answer.results ? "Score" : "Label";
  byId("cost").textContent = `${answer.usage.total_tokens} tokens in ${Math.round(milliseconds)} ms`;
  Object.assign(byId("inspect"), { href: `${form.dataset.requestUrl}${answer.id}/change/`, hidden: !form.dataset.requestUrl });
  byId("results").hidden = false;
}

async function send() {
  const texts = stored ?? ui.texts.value.split("\n").filter((line) => line.trim());
  if (!texts.length) throw new Error("Write at least one text.");
  if (!classifies() && !ui.query.value.trim()) throw new Error("Write a query.");
  const asked = classifies() ? { input: texts } : { query: ui.query.value, documents: texts, return_documents: false };
  const cut = ui.truncate.checked ? { truncate_prompt_tokens: -1 } : {};
  const body = JSON.stringify({ ...cut, ...otherFields(), model: ui.model.value, ...asked, background: false });
  const headers = { Authorization: await authorization(), "Content-Type": "application/json" };
  const start = performance.now();
  const response = await fetch(classifies() ? "/classify" : "/v1/rerank", { method: "POST", headers, body });
  if (!response.ok) throw new Error(explain(response.status, await response.text()));
  show(await response.json(), texts, performance.now() - start);
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  complain();
  [ui.send.disabled, byId("results").hidden] = [true, true];
  await send().catch((error) => complain(error.message));
  ui.send.disabled = false;
});
ui.model.addEventListener("change", update);
ui.texts.addEventListener("input", () => (stored = null));

const { model, query = "", documents = null, ...others } = opened;
if (Object.hasOwn(models, model)) ui.model.value = model;
stored = documents;
ui.query.value = query;
ui.texts.value = (documents ?? []).map((text) => text.replaceAll(/[\r\n]+/g, " ")).join("\n");
ui.other.value = Object.keys(others).length ? JSON.stringify(others) : "";
update();
