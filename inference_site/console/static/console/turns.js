// Shows the playground's conversation. Whatever a user or a model wrote is only ever set as text.

const list = document.getElementById("turns");
const NEAR_END = 60; // pixels

export function element(tag, className, textContent = "") {
  return Object.assign(document.createElement(tag), { className, textContent });
}

let atEnd = true;
let frame = 0;
let followedTo = 0;
list.addEventListener("scroll", () => {
  const near = list.scrollHeight - list.scrollTop - list.clientHeight < NEAR_END;
  atEnd = near || (atEnd && list.scrollTop >= followedTo);
});

// Follows the end of the conversation, unless the reader has scrolled up. Measuring lays the text out, so a frame does
// it once, however many tokens it brings.
function follow() {
  frame ||= requestAnimationFrame(() => {
    if (atEnd) list.scrollTop = list.scrollHeight;
    [frame, followedTo] = [0, list.scrollTop];
  });
}

function extend(node, text) {
  if (text) (node.lastChild ?? node.appendChild(new Text())).appendData(text);
}

function partOf(part) {
  const given = part[part.type];
  if (!["image_url", "video_url"].includes(part.type)) return element("div", "c-text", typeof given === "string" ? given : JSON.stringify(part));
  const url = given.url ?? given;
  if (!url.startsWith("data:")) return element("div", "c-muted c-break", url); // the worker fetches it, and this page never does
  const shown = part.type === "image_url" ? { alt: "An attached picture" } : { controls: true };
  return Object.assign(document.createElement(part.type === "image_url" ? "img" : "video"), { src: url, ...shown });
}

export class Turn {
  constructor({ role, content, tool_calls: calls }) {
    this.node = element("div", role === "user" ? "c-turn c-asked" : "c-turn");
    this.thinking = Object.assign(element("details", "c-thinking"), { hidden: true, open: true });
    this.thinking.append(element("summary", "", "Thinking"), element("div", "c-text"));
    this.text = element("div", "c-text", typeof content === "string" ? content : "");
    this.calls = Object.assign(element("pre", "c-code"), { hidden: true });
    this.footer = element("footer", "");
    const parts = Array.isArray(content) ? content.map(partOf) : [this.text];
    this.node.append(element("h3", "", role), this.thinking, ...parts, this.calls);
    this.add({ tool_calls: calls });
    list.append(this.node);
    atEnd = true;
  }

  add({ content, reasoning, tool_calls: calls }) {
    extend(this.text, content);
    extend(this.thinking.lastChild, reasoning);
    for (const { function: called } of calls ?? []) {
      if (called?.name) extend(this.calls, `${this.calls.firstChild ? "\n" : ""}${called.name} `);
      extend(this.calls, called?.arguments);
    }
    this.thinking.hidden = !this.thinking.lastChild.firstChild;
    this.calls.hidden = !this.calls.firstChild;
    follow();
  }

  note(facts, href) {
    this.footer.replaceChildren(facts.filter(Boolean).join(" · "));
    if (href) this.footer.append(" · ", Object.assign(element("a", "c-link", "Inspect"), { href }));
    if (!this.footer.isConnected) this.node.append(this.footer);
    follow();
  }
}
