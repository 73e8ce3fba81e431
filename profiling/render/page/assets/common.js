// The run's data, and small helpers. Names from a model reach the page as text nodes or through `plain`, never as HTML.
"use strict";

const byId = (id) => document.getElementById(id);
const run = JSON.parse(byId("data").textContent);
const text = (number) => run.texts[number];

// Plotly reads a subset of HTML in its labels.
const plain = (label) => label.replace(/[&<>]/g, (mark) => ({ "&": "&amp;", "<": "&lt;", ">": "&gt;" })[mark]);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const timeUnit = (ns) => (ns >= 1e9 ? [1e9, "s"] : ns >= 1e6 ? [1e6, "ms"] : [1e3, "µs"]);
const byteUnit = (count) =>
  [[2 ** 30, "GiB"], [2 ** 20, "MiB"], [2 ** 10, "KiB"]].find(([size]) => count >= size) ?? [1, "B"];

function formatTime(ns) {
  const [size, unit] = timeUnit(ns);
  return `${(ns / size).toFixed(unit === "µs" ? 1 : 3)} ${unit}`;
}

function formatBytes(count) {
  const [size, unit] = byteUnit(count);
  return `${size === 1 ? count : (count / size).toFixed(2)} ${unit}`;
}
