// These helpers build the page. A string always becomes a text node, so no id or class name from
// the graph can ever be read as markup.

const SVG = "http://www.w3.org/2000/svg";

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) {
      element.addEventListener(name.slice(2), value);
    } else if (value !== false && value != null) {
      element.setAttribute(name, value === true ? "" : value);
    }
  }
  setChildren(element, children);
  return element;
}

/** Replace an element's children. A child that is null or false is left out. */
export function setChildren(element, ...children) {
  element.replaceChildren(
    ...children.flat(Infinity).filter((child) => child != null && child !== false),
  );
}

export function html(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS(SVG, tag), attributes, children);
}

export function card(title, ...children) {
  return html("section", { class: "card", "aria-label": title }, html("h2", {}, title), children);
}

/** A heading that starts with "#" belongs to a column of numbers, which is aligned to the right. */
export function table(headings, rows) {
  const classOf = (place) => (headings[place].startsWith("#") ? "number" : null);
  const head = headings.map((text, place) =>
    html("th", { class: classOf(place) }, text.replace("#", "")),
  );
  const body = rows.map((cells) =>
    html(
      "tr",
      {},
      cells.map((cell, place) => html("td", { class: classOf(place) }, cell)),
    ),
  );
  const whole = html("table", {}, html("thead", {}, html("tr", {}, head)), html("tbody", {}, body));
  return html("div", { class: "scrolls" }, whole);
}

export function hint(...children) {
  return html("p", { class: "hint" }, children);
}

export function loading(text = "Loading…") {
  return html("p", { class: "hint loading", role: "status" }, text);
}

/** Show an error, with a button that does something about it. */
export function problem(message, buttonText, onclick) {
  const button = buttonText && html("button", { type: "button", onclick }, buttonText);
  return html("div", { class: "problem", role: "alert" }, html("p", {}, message), button || null);
}

/** Return a bar that is filled to `share`, from 0 to 1. */
export function bar(share, className = "") {
  const fill = html("span", { class: className });
  fill.style.width = `${100 * Math.min(Math.max(share || 0, 0), 1)}%`;
  return html("span", { class: "bar", "aria-hidden": "true" }, fill);
}

/** Call `draw` with an element's width, now and whenever that changes. */
export function onWidth(element, draw) {
  let drawnWidth = 0;
  new ResizeObserver(() => {
    if (element.clientWidth && element.clientWidth !== drawnWidth) {
      drawnWidth = element.clientWidth;
      requestAnimationFrame(() => draw(drawnWidth));
    }
  }).observe(element);
}

export function nodeHref(type, id) {
  return `#${new URLSearchParams({ type, id })}`;
}

export function nodeLink(type, id) {
  return html("a", { href: nodeHref(type, id), class: "id" }, String(id));
}

export function count(number) {
  return number.toLocaleString("en");
}

/** Write a number with a few digits. NaN and the infinities arrive from the server as text. */
export function short(value, digits = 3) {
  const number = Number(value);
  if (Number.isInteger(number) || !Number.isFinite(number)) return String(value);
  if (Math.abs(number) >= 10 ** digits) return number.toFixed(0);
  return Math.abs(number) < 1e-4 ? number.toExponential(1) : number.toPrecision(digits);
}

export function signed(number) {
  return `${number > 0 ? "+" : ""}${short(number).replace("-", "−")}`;
}
