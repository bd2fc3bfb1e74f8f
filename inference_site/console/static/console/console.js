// What any page can ask for with an attribute: live regions, copying, confirming, and filters that apply at once.

(() => {
  const RETRY_MS = 5000;
  const timers = new WeakMap();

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
      const response = await fetch(url, { headers: { "X-Live": "1" }, ...options });
      if (response.status >= 500) throw new Error(response.statusText);
      const fresh = new DOMParser().parseFromString(await response.text(), "text/html").getElementById(region.id);
      if (turn !== region.turn) return;
      if (!fresh) return location.reload(); // the page has become another, or the session is over
      morph(region, fresh);
      region.dispatchEvent(new Event("refreshed", { bubbles: true }));
      follow(region);
    } catch {
      if (region.dataset.live) follow(region, RETRY_MS);
    }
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

  document.addEventListener("DOMContentLoaded", () => document.querySelectorAll("[data-live]").forEach((one) => follow(one)));
  document.addEventListener("load-region", ({ target, detail }) => load(target, detail.url, detail.options));
  document.addEventListener("click", ({ target }) => {
    const button = target.closest("[data-copy], [data-copy-from]");
    if (button) copy(button);
    else if (!target.closest("a") && getSelection().isCollapsed) target.closest(".c-table tr")?.querySelector(".c-main")?.click();
  });
  document.addEventListener("change", ({ target }) => {
    if (target.matches("[data-submit-on-change] select")) target.form.requestSubmit();
  });
  document.addEventListener("submit", (event) => {
    const question = event.target.dataset.confirm;
    if (question && !confirm(question)) event.preventDefault();
  });
})();
