// What any page can ask for with an attribute: live regions, copying, confirming, and filters that apply at once.

(() => {
  const RETRY_MS = 5000;
  const PATIENCE_MS = 10000;
  const timers = new WeakMap();
  const sending = new Map(); // what releases each form that is being sent

  // Changes only what differs, so that focus, selections, open details and playing clips are left alone.
  function morph(old, fresh) {
    if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) return old.replaceWith(fresh);
    if (old.nodeType !== Node.ELEMENT_NODE) {
      if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
      return;
    }
    if (fresh.hasAttribute("data-keep")) return;
    for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (name === "open" || value === old.getAttribute(name)) continue;
      if (value === null) old.removeAttribute(name);
      else old.setAttribute(name, value);
    }
    const children = [...fresh.childNodes];
    children.forEach((child, index) => {
      const here = old.childNodes[index];
      const twin = child.id ? [...old.children].find((one) => one.id === child.id) : here?.id ? null : here;
      if (!twin) return old.insertBefore(child, here ?? null);
      while (old.childNodes[index] !== twin) old.childNodes[index].remove();
      morph(twin, child);
    });
    while (old.childNodes.length > children.length) old.lastChild.remove();
  }

  // A region with data-live is fetched again after that many milliseconds, for as long as the answer has it too.
  function follow(region, wait = region.dataset.live) {
    clearTimeout(timers.get(region));
    if (!wait || !region.isConnected) return;
    const refresh = () => (document.hidden ? follow(region, 1000) : load(region, region.dataset.url ?? location.href));
    timers.set(region, setTimeout(refresh, wait));
  }

  async function load(region, url, options = {}) {
    clearTimeout(timers.get(region));
    const turn = (region.turn = Symbol());
    try {
      const response = await fetch(url, { headers: { "X-Live": "1" }, signal: AbortSignal.timeout(PATIENCE_MS), ...options });
      if (response.status >= 500) throw new Error(response.statusText);
      const fresh = new DOMParser().parseFromString(await response.text(), "text/html").getElementById(region.id);
      if (turn !== region.turn) return;
      if (!fresh) return location.reload(); // the page has become another, or the session is over
      recover(region);
      morph(region, fresh);
      region.dispatchEvent(new Event("refreshed", { bubbles: true }));
      follow(region);
    } catch {
      if (turn !== region.turn) return;
      if (!sending.size) doubt(region); // leaving the page also breaks a fetch
      if (region.dataset.live) follow(region, RETRY_MS);
    }
  }

  // Says that a region is out of date, and takes back what it said of the present. The next morph puts that right.
  function doubt(region) {
    if (!region.isConnected || region.warning) return;
    const since = new Date(region.heardAt ?? performance.timeOrigin).toISOString().slice(11, 19);
    const textContent = `The service isn't answering. This is how things stood at ${since} UTC.`;
    region.warning = Object.assign(document.createElement("p"), { className: "c-note c-bad c-offline", role: "alert", textContent });
    region.before(region.warning);
    region.classList.add("c-stale");
    for (const one of region.querySelectorAll(".c-forecast")) one.remove();
    for (const one of region.querySelectorAll(".c-badge[data-passing]")) Object.assign(one, { className: "c-badge c-plain", textContent: "unknown" });
  }

  function recover(region) {
    region.warning?.remove();
    [region.warning, region.heardAt] = [null, Date.now()];
  }

  // A link with data-with-form takes along what is typed in that form, whether or not it has been applied.
  function addTyped(link) {
    const url = new URL(link.href);
    for (const field of document.getElementById(link.dataset.withForm).elements) {
      if (field.name && field.type !== "hidden") url.searchParams.set(field.name, field.value);
    }
    link.href = url;
  }

  async function copy(button) {
    const { copy: id, copyFrom: url } = button.dataset;
    try {
      const response = url && (await fetch(url, { redirect: "error" }));
      if (response && !response.ok) throw new Error(response.statusText);
      await toClipboard(response ? await response.text() : document.getElementById(id).textContent);
      button.dataset.said = "Copied";
    } catch {
      button.dataset.said = "Couldn't copy";
    }
    setTimeout(() => delete button.dataset.said, 1500);
  }

  // Browsers keep the clipboard's own interface from pages that come over plain HTTP.
  function toClipboard(text) {
    if (navigator.clipboard) return navigator.clipboard.writeText(text);
    const area = document.body.appendChild(Object.assign(document.createElement("textarea"), { value: text }));
    area.select();
    const done = document.execCommand("copy");
    area.remove();
    if (!done) throw new Error("refused");
  }

  // Ignores a second click. The service would too, but the browser would drop the first response, which may hold a secret.
  function hold(form, button) {
    const release = () => sending.delete(form) && button?.removeAttribute("aria-busy");
    sending.set(form, release);
    button?.setAttribute("aria-busy", "true");
    setTimeout(release, PATIENCE_MS);
  }

  document.addEventListener("DOMContentLoaded", () => document.querySelectorAll("[data-live]").forEach((one) => follow(one)));
  document.addEventListener("load-region", ({ target, detail }) => load(target, detail.url, detail.options));
  document.addEventListener("click", ({ target }) => {
    const [button, link] = [target.closest("[data-copy], [data-copy-from]"), target.closest("[data-with-form]")];
    if (button) copy(button);
    else if (link) addTyped(link);
    else if (!target.closest("a") && getSelection().isCollapsed) target.closest(".c-table tr")?.querySelector(".c-main")?.click();
  });
  document.addEventListener("change", ({ target }) => {
    if (target.matches("[data-submit-on-change] select")) target.form.requestSubmit();
  });
  document.addEventListener("submit", (event) => {
    const { target: form, submitter } = event;
    if (sending.has(form) || (form.dataset.confirm && !confirm(form.dataset.confirm))) event.preventDefault();
    else if (!event.defaultPrevented && form.getAttribute("method") === "post") hold(form, submitter);
  });
  addEventListener("pageshow", () => sending.forEach((release) => release()));
})();
