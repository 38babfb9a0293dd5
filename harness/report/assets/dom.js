// Builders for elements. Strings become text nodes, so nothing from a run is ever parsed as markup.

/** `name` may carry classes, as in "p.muted". Attributes named "on..." are listeners. */
function html(name, attributes, ...children) {
  return build("http://www.w3.org/1999/xhtml", name, attributes, children);
}

function svg(name, attributes, ...children) {
  return build("http://www.w3.org/2000/svg", name, attributes, children);
}

function build(namespace, name, attributes, children) {
  const [tagName, ...classes] = name.split(".");
  const element = document.createElementNS(namespace, tagName);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else element.setAttribute(key, value);
  }
  return fill(element, ...children);
}

/** Replaces the children, skipping those that a condition left empty. */
function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

const STATUS_LOOKS = {
  pass: { mark: "✓", style: "pass", word: "passed" },
  fail: { mark: "✗", style: "fail", word: "failed" },
  "not applicable": { mark: "–", style: "muted", word: "not applicable" },
};

function statusMark(status) {
  const { mark, style, word } = STATUS_LOOKS[status];
  return html(`span.status.${style}`, { role: "img", "aria-label": word }, mark);
}
