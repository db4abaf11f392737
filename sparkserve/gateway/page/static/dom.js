// Builds and changes elements. Names, logs and answers come from strangers, so all is set as text and nothing as HTML.

export const find = (selector, within = document) => within.querySelector(selector);

export function make(tag, className = "", ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

// Writing the same content again would clear the reader's selection, and make a screen reader repeat an alert.
export function setText(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
}

export function setChildren(element, children) {
  const old = element.children;
  const isSame = old.length === children.length && children.every((child, index) => child.isEqualNode(old[index]));
  if (!isSame) element.replaceChildren(...children);
}

/** Make a change to a scrolling element, and stay at its end unless the reader has scrolled away. */
export function keepAtEnd(element, change) {
  const wasAtEnd = element.scrollHeight - element.scrollTop - element.clientHeight < 40;
  change();
  if (wasAtEnd) element.scrollTop = element.scrollHeight;
}
