// What a client or a model wrote only ever becomes a text node: nothing here parses HTML.

const POLL_MS = 1000;
const PATIENCE_MS = 10000;
const LIVE_SECONDS = 3;
const SHORT_SPAN = 60;
const NONE = "–";

const $ = (id) => document.getElementById(id);
const main = document.querySelector("main");
const base = new URL(".", location).href.replace(/\/$/, "");
let key = sessionStorage.getItem("key");

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

// These two leave alone what has not changed, so that a selection lasts and a screen reader rests.
function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

const shown = new WeakMap();
function fill(element, items, render) {
  const signature = JSON.stringify(items);
  if (shown.get(element) !== signature) element.replaceChildren(...items.map(render));
  shown.set(element, signature);
}

function call(path, options = {}) {
  // A header holds bytes, and the server reads a key's as UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key ?? ""));
  const headers = { ...options.headers, ...(key && { authorization: `Bearer ${bytes}` }) };
  return fetch(`${base}/${path}`, { ...options, headers });
}

// Numbers

const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
const whole = (number) => (number == null ? NONE : Math.round(number).toLocaleString("en"));
const rate = (number) => (number && number < 10 ? number.toFixed(1) : whole(number));
const percent = (part, all) => (all ? `${Math.floor((100 * part) / all)}%` : NONE);

function duration(seconds) {
  if (seconds == null) return NONE;
  if (seconds < 1) return `${whole(1000 * seconds)} ms`;
  return seconds < 100 ? `${seconds.toFixed(1)} s` : `${(seconds / 60).toFixed(1)} min`;
}

function size(bytes) {
  return bytes < 2 ** 30 ? `${rate(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`;
}

function clock(seconds) {
  const date = new Date(1000 * seconds);
  const isToday = date.toDateString() === new Date().toDateString();
  const day = isToday ? "" : `${date.toLocaleDateString([], { month: "short", day: "numeric" })}, `;
  return day + date.toLocaleTimeString([], { hourCycle: "h23" });
}

// The monitor

function showHealth(text, tone, trouble = "") {
  write($("health"), text);
  $("health").className = `badge ${tone}`;
  write($("trouble"), trouble);
  $("trouble").hidden = !trouble;
}

function showAbout({ version, model, context, replicas }) {
  const all = (name) => [...new Set(replicas.map((each) => each[name]).filter(Boolean))].join("; ");
  const drafters = { suffix: "From the text", mtp: "MTP head", model: "Draft model" };
  const facts = Object.entries({
    Device: all("hardware"),
    Runner: all("runner"),
    Sampler: all("backend"),
    Context: context && `${whole(context)} tokens`,
    Slots: sum(replicas.map((each) => Number(each.slots ?? 0))),
    Replicas: replicas.length > 1 && replicas.length,
    Drafts: all("spec") === "1" ? "Off" : drafters[all("drafter")],
    "NaN guard": { 0: "Off", 1: "On" }[all("nan_guard")],
    "Loop breaker": all("loop_break").replace(/^./, (letter) => letter.toUpperCase()),
  }).filter(([, value]) => value);
  fill($("facts"), facts, ([name, value]) => make("div", "", make("dt", "", name), make("dd", "", value)));
  write($("version"), version);
  write($("model"), model);

  const ready = replicas.filter((each) => each.health === "ready").length;
  if (ready === replicas.length) showHealth("Ready", "good");
  else if (ready) showHealth(`${ready} of ${replicas.length} ready`, "mended", all("trouble"));
  else if (all("health") === "loading") showHealth("Loading the model", "mended");
  else showHealth("Not serving", "bad", all("trouble"));
}

function showPlot(card, all, speed, span) {
  const series = all.slice(-span);
  const peak = Math.max(...series, 10);
  const step = 10 ** Math.floor(Math.log10(peak)) / 2;
  const top = Math.ceil(peak / step) * step;
  const points = series.map((value, at) => `${(300 * at) / (span - 1)},${100 - (100 * value) / top}`);
  // A prompt's chunk is counted when it ends, so the last seconds may still be empty.
  const isLive = series.slice(-LIVE_SECONDS).some(Boolean);
  const period = span === SHORT_SPAN ? "1 minute" : `${span / 60} minutes`;
  card.querySelector(".line").setAttribute("d", `M${points.join("L")}`);
  card.querySelector(".area").setAttribute("d", `M0,100L${points.join("L")}V100`);
  card.querySelector("svg").ariaLabel = `Tokens a second over ${period}: at most ${rate(Math.max(...series))}`;
  write(card.querySelector("b"), rate(speed));
  write(card.querySelector(".quiet"), `tokens a second ${isLive || !speed ? "while busy" : "when last busy"}`);
  write(card.querySelector(".top"), whole(top));
  write(card.querySelector(".axis span"), `${period} ago`);
}

function showCache({ totals, replicas }) {
  const usages = replicas.map((each) => each.usage).filter(Boolean);
  const both = (name, join) => [name, `most_${name}`].map((each) => join(usages.map((usage) => usage[each])));
  const tiers = usages.length && [
    ["Device", ...both("device_tokens", sum)],
    ["Host memory", ...both("host_bytes", sum)],
    ["Disk", ...both("disk_bytes", (each) => Math.max(...each))], // replicas share the folder
  ];
  write($("hits"), percent(totals.cached, totals.prompt));
  fill($("tiers"), tiers || [], ([name, used, most]) => {
    const level = make("div", "");
    level.style.width = `${most && (100 * used) / most}%`;
    const amount = name === "Device" ? `${whole(used)} of ${whole(most)} tokens` : `${size(used)} of ${size(most)}`;
    const off = name === "Disk" ? "Off; --cache-dir turns it on" : "Off";
    return make("div", "tier", name, make("span", "quiet", most ? amount : off), make("div", "bar", level));
  });
}

function requestRow(request) {
  const figures = Object.entries({
    Prompt: whole(request.prompt),
    Reused: percent(request.cached, request.prompt),
    Reply: whole(request.reply),
    "First token": duration(request.first_token_seconds),
    Time: duration(request.seconds),
  }).map(([label, text]) => {
    const cell = make("td", "number", text);
    cell.dataset.label = label;
    return cell;
  });
  const state = Object.assign(make("span", `badge ${request.tone}`, request.state), { title: request.outcome ?? "" });
  return make(
    "tr",
    "",
    make("td", "", request.number),
    make("td", "", clock(request.at)),
    make("td", "client", request.client || NONE),
    make("td", "", request.route.replace("/v1/", "")),
    ...figures,
    make("td", "", state),
  );
}

function showRequests({ open, recent, running, waiting, totals }) {
  write($("load"), `${running} running, ${waiting} waiting, ${whole(totals.requests)} ended`);
  fill($("open"), open, requestRow);
  fill($("recent"), recent, requestRow);
  $("no-requests").hidden = open.length + recent.length > 0;
}

function showIncidents({ incidents, totals }) {
  write($("incident-count"), totals.incidents ? `${whole(totals.incidents)} since the start` : "");
  fill($("incidents"), incidents, ({ title, detail, tone, at, source }) =>
    make("li", tone, make("h3", "", title), make("p", "", detail), make("p", "quiet", `${clock(at)}, ${source}`)),
  );
  $("no-incidents").hidden = incidents.length > 0;
}

function show(data) {
  const isYoung = !sum([...data.prefill.slice(0, -SHORT_SPAN), ...data.decode.slice(0, -SHORT_SPAN)]);
  for (const name of ["prefill", "decode"]) {
    showPlot($(name), data[name], data.speeds[name], isYoung ? SHORT_SPAN : data[name].length);
  }
  for (const part of [showAbout, showCache, showRequests, showIncidents, showSetup]) part(data);
}

let timer;
async function poll() {
  clearTimeout(timer);
  let data;
  try {
    const response = await call("monitor", { signal: AbortSignal.timeout(PATIENCE_MS) });
    if (response.status === 401) return lock();
    if (response.ok) data = await response.json();
  } catch {
    // The same as any other answer that is no data.
  }
  if (data) {
    show(data);
    main.hidden = false;
    $("lock").hidden = true;
  } else {
    showHealth("No answer", "bad", "The server does not answer. This is what it last said.");
  }
  main.classList.toggle("stale", !data);
  clearTimeout(timer);
  if (!document.hidden) timer = setTimeout(poll, POLL_MS);
}

function lock() {
  write($("lock-note"), key ? "That key was refused." : "It is the value of --api-key or STRATA_API_KEY.");
  showHealth("Locked", "");
  sessionStorage.removeItem("key");
  key = null;
  main.hidden = true;
  $("lock").hidden = false;
  $("key").focus();
}

$("lock").onsubmit = (event) => {
  event.preventDefault();
  key = $("key").value.trim();
  $("key").value = "";
  sessionStorage.setItem("key", key);
  poll();
};
document.onvisibilitychange = () => document.hidden || poll();

// An agent's setup

const quoted = (word) => (/^[\w:/.-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

function showSetup() {
  const agent = document.querySelector("[name=agent]:checked").value;
  const secret = key ? '"$STRATA_API_KEY"' : "none";
  const variables = [
    `export OPENAI_BASE_URL=${quoted(`${base}/v1`)} OPENAI_API_KEY=${secret}`,
    `export ANTHROPIC_BASE_URL=${quoted(base)} ANTHROPIC_API_KEY=${secret}`,
  ];
  const note = agent ? "Run it in your project. It starts the agent with this model and context." : "Any model name will do.";
  write($("command"), agent ? `strata launch ${agent} --url ${quoted(base)}` : variables.join("\n"));
  write($("command-note"), note + (key ? " Put the key in STRATA_API_KEY first." : ""));
}

$("agents").onchange = () => {
  write($("copied"), "");
  showSetup();
};
$("copy").onclick = async () => {
  try {
    await navigator.clipboard.writeText($("command").textContent);
    write($("copied"), "Copied");
  } catch {
    // Over plain HTTP, browsers offer the clipboard only on this machine.
    getSelection().selectAllChildren($("command"));
    write($("copied"), "Selected: copy it with the keyboard");
  }
};

// The chat

let messages = [];
let stopper = null;

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
  throw new Error("The connection was lost.");
}

function following(change) {
  const turns = $("turns");
  const isAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 24;
  change();
  if (isAtEnd) turns.scrollTop = turns.scrollHeight;
}

async function stream(history, signal, take) {
  const response = await call("v1/chat/completions", {
    method: "POST",
    headers: { "content-type": "application/json", "x-title": "This page" },
    body: JSON.stringify({ messages: history, stream: true }),
    signal,
  });
  if (!response.ok) throw new Error((await response.json()).error.message);
  let cause;
  for await (const event of events(response)) {
    if (event.error) throw new Error(event.error.message);
    cause = event.strata?.cause ?? cause;
    take(event.choices[0]?.delta ?? {});
  }
  return cause;
}

function setBusy(isBusy) {
  const hadFocus = [$("send"), $("stop")].includes(document.activeElement);
  $("send").hidden = isBusy;
  $("stop").hidden = !isBusy;
  $("turns").ariaBusy = isBusy;
  if (hadFocus) $(isBusy ? "stop" : "question").focus();
}

async function ask(question) {
  const history = messages;
  const [thought, answer] = [new Text(), new Text()];
  const reasoning = make("details", "", make("summary", "", "Reasoning"), make("p", "words", thought));
  const turn = make("div", "assistant", reasoning, make("p", "words answer", answer));
  const asked = { role: "user", content: question };
  Object.assign(reasoning, { hidden: true, open: true });
  $("turns").append(make("p", "user words", question), turn);
  $("turns").scrollTop = $("turns").scrollHeight;
  stopper = new AbortController();
  setBusy(true);
  try {
    const cause = await stream([...history, asked], stopper.signal, (delta) =>
      following(() => {
        thought.appendData(delta.reasoning_content ?? "");
        answer.appendData(delta.content ?? "");
        reasoning.hidden = !thought.length;
      }),
    );
    if (cause !== "eos") following(() => turn.append(make("p", "quiet", `Ended early: ${cause}`)));
  } catch (error) {
    const isStop = error.name === "AbortError";
    following(() => turn.append(isStop ? make("p", "quiet", "Stopped") : make("p", "notice", error.message)));
    if (!isStop && !answer.length) $("question").value ||= question;
  }
  if (answer.length) history.push(asked, { role: "assistant", content: answer.data });
  stopper = null;
  setBusy(false);
}

$("ask").onsubmit = (event) => {
  event.preventDefault();
  const question = $("question").value;
  if (stopper || !question.trim()) return;
  $("question").value = "";
  ask(question);
};
$("question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("ask").requestSubmit();
};
$("chat").onkeydown = (event) => {
  if (event.key === "Escape") stopper?.abort();
};
$("stop").onclick = () => stopper?.abort();
$("clear").onclick = () => {
  stopper?.abort();
  messages = [];
  $("turns").replaceChildren();
  $("question").focus();
};

poll();
