"use strict";
// All that comes from a run becomes text nodes. Nothing here parses HTML.
const run = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const short = (number) => String(Number(number.toPrecision(3)));

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

document.title = `${run.name}: asyncrl report`;
byId("name").append(run.name);
byId("model").append(run.model);
byId("advice").append(run.advice);
for (const [name, text] of Object.entries(run.facts)) {
  byId("status").append(html("div", {}, html("dt", {}, name), html("dd", {}, text)));
}
