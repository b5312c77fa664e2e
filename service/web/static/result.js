// A finished job: its files and its report.

import * as api from "./api.js";
import { byId, element } from "./dom.js";

const REPORT = "report.html";
const CACHED = "An earlier job had the same model and options. This is its result, with the times measured then.";

export async function showResult(job, onProblem) {
  const frame = byId("report");
  const names = Object.keys(job.artifacts).sort((a, b) => a.startsWith("report.") - b.startsWith("report."));
  byId("downloads").replaceChildren(...names.map((name, place) => downloadLink(job.id, name, !place, onProblem)));
  if (job.cached) byId("notice").textContent = CACHED;
  frame.hidden = !names.includes(REPORT);
  if (!frame.hidden) {
    // A frame cannot send the token, so the report is fetched first.
    const report = new Blob([await api.artifact(job.id, REPORT)], { type: "text/html" });
    const url = URL.createObjectURL(report);
    frame.onload = () => {
      URL.revokeObjectURL(url);
      const { body } = frame.contentDocument;
      new ResizeObserver(() => body.isConnected && (frame.style.height = `${body.offsetHeight + 1}px`)).observe(body);
      byId("result").focus({ preventScroll: true });
      byId("result").scrollIntoView();
    };
    frame.contentWindow.location.replace(url);
  }
  byId("result").hidden = false;
}

function downloadLink(id, name, isMain, onProblem) {
  const className = isMain ? "button primary" : "button";
  const link = element("a", { href: api.artifactUrl(id, name), download: name, className }, `Download ${name}`);
  link.addEventListener("click", (event) => {
    // Nor can a link. Without a token it is left to the browser, which streams the file to disk.
    if (!api.hasToken()) return;
    event.preventDefault();
    if (link.ariaBusy) return;
    Object.assign(link, { ariaBusy: "true", textContent: `Fetching ${name}…` });
    save(id, name)
      .catch(onProblem)
      .finally(() => Object.assign(link, { ariaBusy: null, textContent: `Download ${name}` }));
  });
  return link;
}

async function save(id, name) {
  const href = URL.createObjectURL(await api.artifact(id, name));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
