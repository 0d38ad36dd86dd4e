// The chat and the status panel. Text from a model or a file only ever becomes text nodes.

const $ = (id) => document.getElementById(id);

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

const soft = (...text) => make("p", "soft", ...text);
const whole = (number) => Math.round(number).toLocaleString("en");
const percent = (part, all) => (all ? `${((100 * part) / all).toFixed(1)}%` : "–");
const size = (bytes) => (bytes < 2 ** 30 ? `${Math.ceil(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

async function call(path, options = {}) {
  const headers = sessionStorage.apiKey ? { Authorization: `Bearer ${sessionStorage.apiKey}` } : {};
  const response = await fetch(path, { ...options, headers });
  $("login").hidden = response.status !== 401;
  if (response.status === 401) throw new Error("an API key is needed");
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

// Status

/** A bar that is divided among named amounts, and its legend. */
function shares(amounts, format) {
  const parts = Object.values(amounts).map((amount) => {
    const part = make("span", "");
    part.style.width = percent(amount, sum(Object.values(amounts)));
    return part;
  });
  const legend = Object.entries(amounts).map(([name, amount]) => make("span", "", `${name} ${format(amount)}`));
  return [make("div", "bar", ...parts), make("p", "legend soft", ...legend)];
}

function describe(model) {
  const minutes = Math.max(1, Math.ceil((model.expires - Date.now() / 1000) / 60));
  const idle = model.expires ? `unloads in ${minutes} min` : "idle";
  const doing = model.loading ? "loading" : model.running ? `${model.running} running` : idle;
  const where = model.on_card ? "GPU" : "CPU";
  return [make("h3", "", model.name), soft(`${where} · context ${whole(model.context)} · ${doing}`)];
}

/** A pixel for each expert: layers from top to bottom, lit where the expert is on the card. */
function residency(layers) {
  const canvas = Object.assign(make("canvas", ""), { width: layers[0].length, height: layers.length });
  const pen = canvas.getContext("2d");
  pen.fillStyle = getComputedStyle(document.querySelector("h1")).color;
  layers.forEach((layer, y) => [...layer].forEach((bit, x) => bit === "1" && pen.fillRect(x, y, 1, 1)));
  return canvas;
}

function cardSections({ name, placement: { card } }) {
  const held = { experts: card.expert_bytes, dense: card.dense_bytes, state: card.state_bytes };
  const free = Math.max(0, card.budget_bytes - sum(Object.values(held)));
  const about = soft(`${name} on ${card.name}, budget ${size(card.budget_bytes)}`);
  const memory = make("section", "", make("h2", "", "GPU memory"), about, ...shares({ ...held, other: free }, size));
  if (!card.residency.length) return [memory];
  const experts = card.residency.join("");
  const resident = percent(experts.replaceAll("0", "").length, experts.length);
  const uses = { "on the GPU": card.hits, "by the CPU": card.cpu_misses, "over PCIe": card.link_misses };
  const map = [soft(`${resident} resident; a row for each layer`), residency(card.residency)];
  const served = shares(uses, (count) => percent(count, sum(Object.values(uses))));
  return [memory, make("section", "", make("h2", "", "Experts"), ...map, ...served)];
}

const history = Array(60).fill(0);

function showStatus({ models, counters, cache, waiting, fault, daemon, version }) {
  const running = sum(models.map((model) => model.running));
  $("state").textContent = `${version} · ${running || waiting ? `${running} running, ${waiting} waiting` : "idle"}`;
  $("fault").textContent = fault ?? daemon?.config_error ?? "";
  $("fault").hidden = !$("fault").textContent;

  for (const kind of ["write", "read"]) {
    const rate = Math.max(0, ...models.map((model) => model[`${kind}_rate`]));
    $(kind).textContent = rate ? whole(rate) : "–";
  }
  $("hits").textContent = percent(counters.cached_tokens, counters.cached_tokens + counters.read_tokens);
  $("guesses").textContent = percent(counters.accepted_tokens, counters.guessed_tokens);
  history.push(sum(models.map((model) => (model.running ? model.write_rate : 0))));
  history.shift();
  const top = Math.max(1, ...history);
  $("history").setAttribute("points", history.map((rate, x) => `${x},${20 - (19 * rate) / top}`).join(" "));

  $("models").replaceChildren(...(models.length ? models.flatMap(describe) : [soft("None. A request loads its model.")]));
  $("cards").replaceChildren(...models.filter((model) => model.placement.card).flatMap(cardSections));
  $("cache").replaceChildren(...shares({ GPU: cache.gpu_bytes, RAM: cache.ram_bytes, disk: cache.disk_bytes }, size));
}

async function listModels(preferred) {
  const names = (await (await call("v1/models")).json()).data.map((model) => model.id);
  if (names.join() === [...$("model").options].map((option) => option.value).join()) return;
  $("model").replaceChildren(...names.map((name) => new Option(name, name, false, name === preferred)));
}

async function refresh() {
  try {
    const status = await (await call("status")).json();
    showStatus(status);
    if (!$("model").value) await listModels(status.models[0]?.name);
    $("model").hidden = !$("model").value;
    if (!$("model").value) $("state").textContent = "no models yet: get one with `hearth pull`";
  } catch (error) {
    $("state").textContent = error instanceof TypeError ? "the daemon does not answer" : error.message;
  }
}

// Chat

let messages = [];
let underWay = null;

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = "", read; !(read = await reader.read()).done; ) {
    const lines = (pending + read.value).split("\n");
    pending = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

/** Fenced code is set apart; all else stays as it was written. */
const formatted = (text) => text.split(/\n*^```.*\n*/m).map((part, index) => make(index % 2 ? "pre" : "p", "", part));

async function ask(prompt) {
  const conversation = messages;
  const question = { role: "user", content: prompt };
  const answer = { role: "assistant", content: "", reasoning_content: "" };
  const [thoughts, text, remark] = [make("p", ""), make("div", "answer"), soft("…")];
  const thinking = Object.assign(make("details", "soft", make("summary", "", "Thinking"), thoughts), { hidden: true });
  $("chat").append(make("article", "user", prompt), make("article", "", thinking, text, remark));
  remark.scrollIntoView({ block: "nearest" });
  // Once a frame, since tokens can come faster than the page can be laid out.
  let frame = 0;
  function draw() {
    frame = 0;
    const following = $("chat").scrollHeight - $("chat").scrollTop - $("chat").clientHeight < 60;
    thoughts.textContent = answer.reasoning_content;
    thinking.hidden = !answer.reasoning_content;
    text.replaceChildren(...formatted(answer.content));
    if (following) $("chat").scrollTop = $("chat").scrollHeight;
  }
  underWay = new AbortController();
  $("send").textContent = "Stop";
  try {
    const request = { model: $("model").value, messages: [...conversation, question] };
    const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
    const response = await call("v1/chat/completions", { method: "POST", body, signal: underWay.signal });
    for await (const { error, choices, usage } of events(response)) {
      if (error) throw new Error(error.message);
      for (const key of ["content", "reasoning_content"]) answer[key] += choices[0]?.delta[key] ?? "";
      frame ||= requestAnimationFrame(draw);
      if (usage) {
        const cached = usage.prompt_tokens_details.cached_tokens;
        remark.textContent = `${usage.completion_tokens} tokens · ${cached} of ${usage.prompt_tokens} prompt tokens cached`;
      }
    }
  } catch (error) {
    if (underWay.signal.aborted) remark.textContent = "stopped";
    else remark.replaceWith(make("p", "error", error.message));
  }
  if (answer.content) conversation.push(question, answer);
  underWay = null;
  $("send").textContent = "Send";
  refresh();
}

$("ask").onsubmit = (event) => {
  event.preventDefault();
  if (underWay) return underWay.abort();
  if ($("prompt").value.trim()) ask($("prompt").value);
  $("prompt").value = "";
};
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!underWay) $("ask").requestSubmit();
};
$("clear").onclick = () => {
  underWay?.abort();
  messages = [];
  $("chat").replaceChildren();
};
$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.apiKey = $("key").value.trim();
  refresh();
};
$("model").onfocus = () => listModels($("model").value);

for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
