// Sends a batch's file or a table to /v1/files, and then submits the page's form with its id.

import { authorization, explain } from "./api.js";
import { whenChosen } from "./files.js";

const form = document.getElementById("upload");
const [input, button, progress, problem] = ["[type=file]", "button", "progress", "[role=alert]"].map((one) => form.querySelector(one));

// Only XMLHttpRequest says how far an upload is.
function send(file, credentials) {
  return new Promise((resolve, reject) => {
    const [call, body] = [new XMLHttpRequest(), new FormData()];
    body.append("purpose", form.dataset.purpose ?? "batch");
    body.append("file", file);
    call.open("POST", "/v1/files");
    call.setRequestHeader("Authorization", credentials);
    call.upload.onprogress = ({ loaded, total }) => (progress.value = loaded / total);
    call.onerror = () => reject(new Error("The upload broke off. Try again."));
    call.onload = () => (call.status === 200 ? resolve(JSON.parse(call.response).id) : reject(new Error(explain(call.status, call.response))));
    call.send(body);
  });
}

async function start(file) {
  if (!file || button.disabled) return;
  [button.disabled, progress.hidden, problem.hidden] = [true, false, true];
  try {
    const most = Number(form.dataset.mostBytes);
    if (file.size > most) throw new Error(`The file has ${file.size} bytes, and the limit is ${most}. Split it.`);
    form.elements.file_id.value = await send(file, await authorization());
    form.submit();
  } catch (error) {
    [problem.textContent, problem.hidden] = [error.message, false];
  }
  [button.disabled, progress.hidden] = [false, true];
}

button.addEventListener("click", () => input.click());
whenChosen(input, ([file]) => start(file));
for (const name of ["dragover", "dragleave", "drop"]) {
  form.addEventListener(name, (event) => {
    event.preventDefault();
    form.classList.toggle("c-over", name === "dragover");
    if (name === "drop") start(event.dataTransfer.files[0]);
  });
}
