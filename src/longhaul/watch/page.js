const EVERY_MS = 200;
const byId = (id) => document.getElementById(id);
const whole = (number) => Math.round(number).toLocaleString("en");
let drawn = null;
let hasEnded = false;

function write(id, text, isBad = false) {
  // A screen reader announces the state whenever its text is replaced.
  if (byId(id).textContent !== text) byId(id).textContent = text;
  byId(id).classList.toggle("bad", isBad);
}

function showFit({ misfit, limit, misfits }) {
  const isBad = misfit !== null && misfit > limit;
  const verdict = isBad ? "Does not fit: check the focus, axes and unit" : "Fits";
  write("fit", misfit?.toFixed(2) ?? "–", isBad);
  write("verdict", misfit === null ? "Needs more frames" : `${verdict} (limit ${limit})`);
  const top = Math.max(1, limit ?? 0, ...misfits);
  const points = misfits.map((each, n) => `${n / Math.max(misfits.length - 1, 1)},${1 - each / top}`);
  const [line, curve] = byId("history").children;
  curve.setAttribute("points", points.join(" "));
  for (const end of ["y1", "y2"]) line.setAttribute(end, 1 - (limit ?? 0) / top);
}

async function showImages({ images, image_id }) {
  const figures = images.map(async ({ name, label, range, colours }) => {
    // A clone would belong to the template's document, and an image that moves there loads again.
    const figure = document.importNode(document.querySelector("template").content.firstElementChild, true);
    const [title, low, scale, high] = figure.lastElementChild.children;
    [title.textContent, low.textContent, high.textContent] = [label, ...range.map((n) => n.toFixed(2))];
    scale.style.background = `linear-gradient(to right, ${colours})`;
    const image = Object.assign(new Image(), { id: name, alt: label, src: `${name}.png?${image_id}` });
    await image.decode();
    figure.firstElementChild.replaceWith(image);
    return figure;
  });
  document.querySelector("main").replaceChildren(...(await Promise.all(figures)));
  drawn = image_id;
}

async function refresh() {
  try {
    const status = await (await fetch("status.json")).json();
    if (status.image_id !== drawn) await showImages(status);
    const { scan, state, written, positions, total } = status;
    hasEnded = state === "finished" || state === "failed";
    document.title = `${scan}: longhaul watch`;
    write("scan", scan);
    write("state", status.message, state === "failed");
    write("frames", whole(status.frames));
    write("written", `${whole(written)}${total ? ` of ${whole(total)}` : ""} written, ${whole(positions)} positions`);
    write("rate", status.rate < 10 ? status.rate.toFixed(1) : whole(status.rate));
    write("size", status.size_px ? `Image of ${status.size_px.map(whole).join(" × ")} pixels` : "");
    showFit(status);
    const items = status.warnings.map((text) => Object.assign(document.createElement("li"), { textContent: text }));
    byId("warnings").replaceChildren(...items);
    setTimeout(refresh, EVERY_MS);
  } catch {
    if (!hasEnded) write("state", "longhaul watch is not answering. This is the last image that it sent.", true);
    setTimeout(refresh, 5 * EVERY_MS);
  }
}

refresh();
