"use strict";
// Whatever comes from the server is put in text nodes, and never parsed as HTML.

const byId = (id) => document.getElementById(id);
const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

function element(tag, text, properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

/** Appends to a node, and reveals the hidden part of the page that holds it. */
function show(node, ...children) {
  node.append(...children);
  node.closest("[hidden]")?.removeAttribute("hidden");
}
