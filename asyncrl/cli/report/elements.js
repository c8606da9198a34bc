"use strict";
// Builds the page's elements, and fills in its header.
// All text from a run becomes text nodes. No script of this page parses HTML.

const run = JSON.parse(byId("data").textContent);

function byId(id) {
  return document.getElementById(id);
}

// Returns a number as text, with three significant digits.
function formatNumber(number) {
  const rounded = Number(number.toPrecision(3));
  return String(rounded);
}

// Returns a new HTML element. A child is a node, a string or a list of those.
function html(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

// Returns a new SVG element, from the same arguments as `html`.
function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    element.setAttribute(name, value);
  }
  element.append(...children.flat());
  return element;
}

function showHeader() {
  document.title = `${run.name}: asyncrl report`;
  byId("name").append(run.name);
  byId("model").append(run.model);
  byId("advice").append(run.advice);
  for (const [name, text] of Object.entries(run.facts)) {
    const fact = html("div", {}, html("dt", {}, name), html("dd", {}, text));
    byId("status").append(fact);
  }
}

showHeader();
