// Class and model names are untrusted, so they are inserted only as text nodes.

const MAX_COLUMNS = 32; // Up to this many classes, the server gives each column of a grid one class.
const MAX_LISTED_CLASSES = 500;
const CELL_PIXELS = 80;

const $ = (id) => document.getElementById(id);
let models = [];
let selectedLabels = new Set();
let abortController = new AbortController();
let shownSeed = "";

const getModel = () => models[$("model").selectedIndex];

function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

async function fetchApi(url, signal, body) {
  const key = $("key").value.trim();
  const method = body ? "POST" : "GET";
  const response = await fetch(url, { signal, method, body, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  if (response.status === 401) {
    $("unlock").hidden = false;
    throw new Error(key ? "That API key is wrong." : "This server needs its API key.");
  }
  if (!response.ok) throw new Error((await response.json()).error);
  return response;
}

function withErrorDisplay(action) {
  return async (event) => {
    event?.preventDefault();
    $("error").textContent = "";
    try {
      await action();
    } catch (error) {
      if (error.name !== "AbortError") $("error").textContent = error.message;
    }
  };
}

async function loadModels() {
  ({ models } = await (await fetchApi("v1/models")).json());
  $("unlock").hidden = true;
  $("settings").hidden = false;
  $("model").replaceChildren(...models.map(({ name }) => new Option(name)));
  await selectModel();
}

async function selectModel() {
  const { classes, shape: [height, width, channels], truncation, condition } = getModel();
  const conditionSummary = condition ? `from ${condition.columns?.join(", ") ?? `${condition.name} files`}` : `${classes.length} classes`;
  $("about").textContent = `${width}×${height} ${channels === 1 ? "grey" : "color"}, ${conditionSummary.slice(0, 300)}`;
  for (const control of document.querySelectorAll("[data-for]"))
    control.hidden = !control.dataset.for.split(" ").includes(condition?.name ?? "label");
  $("vector").value = condition?.low?.map((low, i) => +((low + condition.high[i]) / 2).toPrecision(4)).join(", ") ?? "";
  $("result").hidden = true;
  $("truncation").placeholder = truncation ?? "none";
  $("filter").value = "";
  selectedLabels = new Set(classes.slice(0, 10).keys());
  renderClassList();
  if (!condition || condition.low) await sampleImages();
}

function renderClassList() {
  const text = $("filter").value.toLowerCase();
  const matches = [...getModel().classes.entries()].filter(([, name]) => name.toLowerCase().includes(text));
  const rows = matches.slice(0, MAX_LISTED_CLASSES).map(([label, name]) => {
    const onchange = ({ target }) => (target.checked ? selectedLabels.add(label) : selectedLabels.delete(label));
    return createElement("label", {}, createElement("input", { type: "checkbox", checked: selectedLabels.has(label), onchange }), name);
  });
  const overflowNote = matches.length > MAX_LISTED_CLASSES ? [`${matches.length - MAX_LISTED_CLASSES} more: search to find them`] : [];
  $("classes").replaceChildren(...rows, ...overflowNote);
}

// Returns the column names, and the request fields that select those columns.
async function getRequestedColumns() {
  const { classes, condition } = getModel();
  if (condition?.low) return [["vector"], { inputs: [$("vector").value.trim().split(/\s*[,\s]\s*/).map(Number)] }];
  if (condition) {
    const files = [...$("files").files];
    const encodeBase64 = async (file) => btoa(Array.from(new Uint8Array(await file.arrayBuffer()), (byte) => String.fromCharCode(byte)).join(""));
    return [files.map(({ name }) => name), { inputs: await Promise.all(files.map(encodeBase64)) }];
  }
  const names = [...selectedLabels].sort((a, b) => a - b).map((label) => classes[label]);
  return [names, { class: names }];
}

async function sampleImages() {
  const [names, fields] = await getRequestedColumns();
  if (!names.length || names.length > MAX_COLUMNS)
    throw new Error(`Choose from 1 to ${MAX_COLUMNS} ${fields.class ? "classes" : "files"}.`);
  fields.n = names.length * $("each").value;
  if ($("truncation").value) fields.truncation = Number($("truncation").value);
  const base = new URL(`v1/models/${encodeURIComponent(getModel().name)}/sample`, location.href);
  // The seed stays text, since it may be too large for a JavaScript number.
  const buildRequest = (seed) => {
    if (fields.inputs) return [base, JSON.stringify(fields).replace(/}$/, seed ? `,"seed":${BigInt(seed)}}` : "}")];
    const url = new URL(base);
    for (const [key, values] of Object.entries(seed ? { ...fields, seed } : fields))
      for (const value of [values].flat()) url.searchParams.append(key, value);
    return [url];
  };

  abortController.abort();
  abortController = new AbortController();
  const [requestUrl, requestBody] = buildRequest($("seed").value);
  const response = await fetchApi(requestUrl, abortController.signal, requestBody);
  const image = await response.blob();
  shownSeed = response.headers.get("Cgan-Seed");
  showResult(image, names, fields.n, Number(response.headers.get("Cgan-Columns")));
  const [url, body] = buildRequest(shownSeed);
  const key = $("key").value ? ' -H "Authorization: Bearer $CGAN_API_KEY"' : "";
  const json = body ? ` --json '${body}'` : "";
  $("curl").textContent = `curl --fail -g${key}${json} -o grid.png '${url.href.replaceAll("'", "%27")}'`;
  $("copy").textContent = "Copy the curl command";
}

function showResult(image, names, count, columns) {
  const { name, shape: [, width] } = getModel();
  URL.revokeObjectURL($("grid").src);
  $("grid").src = $("download").href = URL.createObjectURL(image);
  $("download").download = `${name}-${shownSeed}.png`;
  $("figure").style.width = `${columns * width * Math.ceil(CELL_PIXELS / width)}px`;
  const titles = Array.from({ length: columns }, (_, column) => names[column % names.length]);
  $("captions").replaceChildren(...titles.map((title) => createElement("span", { title }, title)));
  $("summary").textContent = `${count} ${count === 1 ? "image" : "images"}, seed ${shownSeed}`;
  $("result").hidden = false;
}

async function copyCommand() {
  getSelection().selectAllChildren($("curl"));
  // Browsers offer the clipboard only over HTTPS and on localhost.
  await navigator.clipboard?.writeText($("curl").textContent);
  $("copy").textContent = navigator.clipboard ? "Copied" : "Selected: press Ctrl-C";
}

$("unlock").onsubmit = withErrorDisplay(loadModels);
$("settings").onsubmit = withErrorDisplay(sampleImages);
$("model").onchange = withErrorDisplay(selectModel);
$("copy").onclick = withErrorDisplay(copyCommand);
$("filter").oninput = renderClassList;
$("keep").onclick = () => ($("seed").value = shownSeed);
$("clear").onclick = () => {
  selectedLabels.clear();
  renderClassList();
};
withErrorDisplay(loadModels)();
