// Draws the report from its data. Every text of the user's goes through `element` or `plain`.
(() => {
  const byId = (id) => document.getElementById(id);
  const data = JSON.parse(byId("data").textContent);
  const PALETTE = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a4fbf", "#8c564b", "#8a8a00", "#d62728"];
  const GREYS = ["#444b59", "#8a93a3"];
  const MOST_AGENTS = 12;

  const plain = (text) => text.replace(/[&<>%]/g, (c) => `&#${c.charCodeAt(0)};`); // Plotly reads tags
  const number = (x) => (x === null ? "none" : String(Number(x.toPrecision(4))));
  const runs = data.players.filter((each) => !each.baseline).map((each) => each.name);
  const baselines = data.players.filter((each) => each.baseline);
  const colourOf = (name) =>
    runs.includes(name) ? PALETTE[runs.indexOf(name) % PALETTE.length] : GREYS[baselines.findIndex((x) => x.name === name) % 2];

  function element(tag, children = [], className = "") {
    const made = Object.assign(document.createElement(tag), { className });
    made.append(...[children].flat());
    return made;
  }

  function table([head, ...rows]) {
    const row = (tag, cells) => element("tr", cells.map((cell) => element(tag, cell)));
    return element("table", [row("th", head), ...rows.map((cells) => row("td", cells))]);
  }

  function choose(id, names, show) {
    const select = byId(id);
    select.replaceChildren(...names.map((name) => element("option", name)));
    select.onchange = () => show(select.selectedIndex);
    if (names.length) show(0);
  }

  function plot(id, traces, height, x, y, more = {}) {
    const axis = (title, own) => ({ title: { text: plain(title), standoff: 10 }, automargin: true, gridcolor: "#eceef2", zeroline: false, ...own });
    const layout = {
      height,
      margin: { l: 60, r: 20, t: 24, b: 45 },
      font: { family: "system-ui, sans-serif", size: 13, color: "#1d2330" },
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
      ...more,
      xaxis: axis(x, more.xaxis),
      yaxis: axis(y, more.yaxis),
    };
    const buttons = [["toImage", "resetScale2d"]];
    Plotly.react(id, traces, layout, { responsive: true, displaylogo: false, displayModeBar: true, modeBarButtons: buttons, toImageButtonOptions: { format: "svg", filename: id } });
  }

  const named = (names) => ({ tickvals: names.map((_, i) => i), ticktext: names.map(plain), showgrid: false });

  function showScores() {
    byId("verdicts").append(...data.verdicts.map((each) => element("p", each)));
    byId("scores").append(table(data.table), element("p", `${data.method} ${data.training}`, "quiet"));
    const traces = data.players.flatMap(({ name, measures }, row) => {
      const { mean, interval, by_seed: seeds } = measures.return;
      const color = colourOf(name);
      const error = interval ? { array: [interval[1] - mean], arrayminus: [mean - interval[0]], color, width: 5 } : {};
      return [
        { x: seeds, y: seeds.map(() => row + 0.25), mode: "markers", marker: { color, size: 6, opacity: 0.45 }, hoverinfo: "x", visible: seeds.length > 1 },
        { x: [mean], y: [row], mode: "markers", marker: { color, size: 10 }, error_x: error, hoverinfo: "x" },
      ];
    });
    const names = data.players.map((each) => each.name);
    const label = `return, with its 95% interval${data.players.some((each) => each.seeds > 1) ? " and each seed" : ""}`;
    plot("score-plot", traces, 85 + 36 * names.length, label, "", { showlegend: false, yaxis: { ...named(names), range: [names.length - 0.4, -0.5] } });
  }

  function showDiagnosis([name, [findings, notes]]) {
    const paragraphs = findings.flatMap(([title, evidence, advice]) => [element("p", [element("strong", `${title}. `), evidence]), element("p", `Try this: ${advice}`, "advice")]);
    const made = element("div", [element("h3", name), ...paragraphs, ...notes.map((each) => element("p", each, "quiet"))], "diagnosis");
    made.style.borderColor = colourOf(name);
    byId("diagnoses").append(made);
  }

  function showCurves(index) {
    const [metric, curves] = data.curves[index];
    const traces = [];
    const means = [];
    let last = 0;
    for (const [name, label, [x, mean, low, high]] of curves) {
      const [color, legendgroup] = [colourOf(name), String(runs.indexOf(name))];
      const kept = (values) => values.filter((_, i) => low[i] !== null);
      const outline = { x: [...kept(x), ...kept(x).reverse()], y: [...kept(low), ...kept(high).reverse()] };
      traces.push({ ...outline, mode: "none", fill: "toself", fillcolor: `${color}26`, hoverinfo: "skip", showlegend: false, legendgroup });
      traces.push({ x, y: mean, name: plain(label), mode: x.length < 5 ? "lines+markers" : "lines", line: { color, width: 2 }, legendgroup });
      last = Math.max(last, x.at(-1));
      means.push(...mean);
    }
    for (const [name, mean] of data.scores[index]) {
      const color = colourOf(name);
      const end = curves.find(([each]) => each === name)?.[2][0].at(-1);
      const marker = { color, symbol: "diamond", size: 11, line: { color: "white", width: 1 } };
      if (!runs.includes(name)) traces.push({ x: [0, last], y: [mean, mean], name: plain(name), mode: "lines", line: { color, dash: "dash", width: 1.5 } });
      else traces.push({ x: [end ?? last], y: [mean], name: plain(`${name}, final score`), mode: "markers", marker });
      means.push(mean);
    }
    // The bands of few seeds can be so wide that they would flatten the lines.
    const [low, high] = [Math.min(...means), Math.max(...means)];
    const yaxis = high > low ? { autorangeoptions: { clipmin: low - 0.3 * (high - low), clipmax: high + 0.3 * (high - low) } } : {};
    plot("curves", traces, 420, "environment steps", data.axes[index], { showlegend: true, hovermode: "x unified", yaxis });
  }

  function showPayoffs({ note, seats, players, returns, cells }) {
    byId("seat").hidden = Boolean(note) || seats.length > 2;
    if (note) return byId("payoffs").append(element("p", note));
    if (seats.length > 2) return byId("payoffs").append(table(cells));
    choose("seat", seats.map((seat) => `return of ${seat}`), (seat) => {
      const z = returns.map((row) => row.map((each) => each[seat]));
      const text = z.map((row, i) => row.map((_, j) => cells[1 + i * players.length + j][2 + seat]));
      const signed = Math.min(...z.flat()) < 0 && Math.max(...z.flat()) > 0;
      const colorscale = signed ? [[0, "#e8935a"], [0.5, "#f7f7f7"], [1, "#4f9fd1"]] : [[0, "#f3f8fc"], [1, "#4f9fd1"]];
      const heat = { type: "heatmap", z, text, colorscale, zmid: signed ? 0 : undefined, xgap: 3, ygap: 3, showscale: false, texttemplate: "%{z:.3~r}", hovertemplate: "%{text}<extra></extra>" };
      plot("payoffs", [heat], 130 + 48 * players.length, `plays ${seats[1]}`, `plays ${seats[0]}`, { xaxis: named(players), yaxis: { ...named(players), autorange: "reversed" } });
    });
  }

  function card(decision, colour) {
    const line = (name, value) => [element("span", name, "quiet"), value];
    const bars = (decision.probabilities ?? []).map(([action, odds]) => {
      const bar = element("i");
      bar.style.width = `${100 * odds}%`;
      return element("div", [element("span", action), element("span", odds < 0.001 ? "<0.1%" : `${(100 * odds).toFixed(1)}%`), element("span", bar)], `bar${action === decision.action ? " taken" : ""}`);
    });
    const made = element("div", [
      element("strong", decision.agent + (decision.judged ? "" : " (the opponent)")),
      ...decision.obs.flatMap(([name, text]) => line(name, element("code", text))),
      ...line("action", element("code", decision.action)),
      ...(decision.value === null ? [] : line("value", element("span", number(decision.value)))),
      ...line("reward", element("span", number(decision.reward))),
      ...(bars.length ? line("probabilities", element("div", bars)) : []),
    ], "agent");
    made.style.borderColor = colour;
    return made;
  }

  function showEpisode(index) {
    const { frames, pictures, decisions, returns, whole } = data.episodes[index];
    const agents = [...new Set(decisions.map((each) => each.agent))];
    const colour = (agent) => PALETTE[agents.indexOf(agent) % PALETTE.length];
    const [slider, last] = [byId("tick"), frames.length - 1];
    const marker = () => [{ type: "line", x0: +slider.value, x1: +slider.value, yref: "paper", y0: 0, y1: 1, line: { color: "#5d6677", width: 1 } }];
    const totals = returns.slice(0, MOST_AGENTS).map(([agent, total]) => `${number(total)} for ${agent}`).join(", ");
    const outcome = returns.length === 1 ? `Its return is ${number(returns[0][1])}.` : totals && `Its returns are ${totals}.`;
    byId("outcome").textContent = `This is the first of the scored episodes. ${outcome} ${whole ? "" : "It is too long to show whole."}`;

    function step(to) {
      const tick = (slider.value = Math.max(0, Math.min(last, to)));
      const frame = frames.slice(0, tick + 1).findLast(Boolean);
      const drawn = pictures ? Object.assign(element("img"), { src: `data:image/webp;base64,${frame}`, alt: `Step ${tick}` }) : element("pre", frame ?? "");
      const cards = decisions.filter((each) => each.tick === tick).slice(0, MOST_AGENTS).map((each) => card(each, colour(each.agent)));
      byId("position").textContent = `step ${tick} of ${last}`;
      byId("frame").replaceChildren(...(frame ? [drawn] : []));
      byId("agents").replaceChildren(...(cards.length ? cards : [element("p", whole && tick === last ? "The episode is over." : "No decision is shown.", "quiet")]));
      Plotly.relayout("timeline", { shapes: marker() });
    }

    const sums = new Map();
    const series = decisions.map(({ agent, reward, value, numbers }) => {
      sums.set(agent, (sums.get(agent) ?? 0) + reward);
      return new Map([...(value === null ? [] : [["value", value]]), ["return so far", sums.get(agent)], ["reward", reward], ...numbers]);
    });
    const names = [...new Set(series.flatMap((each) => [...each.keys()]))];
    Object.assign(slider, { max: last, value: 0, oninput: () => step(+slider.value) });
    choose("number", names.length ? names : ["reward"], (chosen) => {
      const traces = agents.slice(0, MOST_AGENTS).map((agent) => {
        const own = decisions.flatMap((each, i) => (each.agent === agent ? [[each.tick, series[i].get(names[chosen]) ?? null]] : []));
        return { x: own.map(([x]) => x), y: own.map(([, y]) => y), name: plain(agent), mode: own.length < 60 ? "lines+markers" : "lines", line: { color: colour(agent) } };
      });
      plot("timeline", traces, 240, "step", names[chosen] ?? "", { shapes: marker() });
    });
    byId("timeline").removeAllListeners("plotly_click");
    byId("timeline").on("plotly_click", ({ points }) => step(points[0].x));
    byId("back").onclick = () => step(+slider.value - 1);
    byId("next").onclick = () => step(+slider.value + 1);
    byId("play").onclick = () => {
      if (timer) return pause();
      if (+slider.value === last) step(0);
      byId("play").textContent = "Pause";
      timer = setInterval(() => (+slider.value < last ? step(+slider.value + 1) : pause()), last > 60 ? 50 : 600);
    };
    pause();
    step(0);
  }

  let timer = null;
  function pause() {
    timer = clearInterval(timer);
    byId("play").textContent = "Play";
  }

  document.title = byId("title").textContent = data.title;
  byId("subtitle").textContent = `A report by everyturn ${data.version}. The episodes have the seed ${data.seed}.${data.opponent ? ` The opponent is ${data.opponent}.` : ""}`;
  showScores();
  data.diagnoses.forEach(showDiagnosis);
  byId("learning").hidden = !data.curves.length;
  choose("metric", data.curves.map(([metric]) => metric), showCurves);
  byId("line-ups").hidden = !data.payoffs;
  if (data.payoffs) showPayoffs(data.payoffs);
  choose("player", data.episodes.map((each) => each.name), showEpisode);
  byId("differences").hidden = data.settings.length < 2;
  byId("settings").append(table(data.settings));
})();
