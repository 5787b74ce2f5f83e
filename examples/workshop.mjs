// A simulator in JavaScript, with a whole client for everyturn's protocol. It needs Node.js 18.
// `workshop.py` trains on it. To play against a served policy: node workshop.mjs URL

import { randomUUID } from "node:crypto";

const [url = "http://127.0.0.1:7878", copies = 16] = process.argv.slice(2);
const headers = { "Content-Type": "application/json" };
if (process.env.EVERYTURN_TOKEN) headers.Authorization = `Bearer ${process.env.EVERYTURN_TOKEN}`;

class EpisodeLost extends Error {}

// The server answers a repeated request as it did the first time, so it is safe to try again.
async function post(path, message) {
  const request = { method: "POST", headers, body: JSON.stringify(message) };
  for (let tries = 0; tries < 120; tries++) {
    const [status, reply] = await fetch(`${url}/v1/${path}`, request)
      .then(async (response) => [response.status, await response.json()])
      .catch(() => []);
    if (status === 200) return reply;
    if (status === 410) throw new EpisodeLost(reply.error);
    if (status && status !== 429) throw new Error(reply.error);
    await new Promise((resume) => setTimeout(resume, 250));
  }
  throw new Error(`No answer from ${url} in 30 seconds.`);
}

async function play(simulate) {
  const { episode, seed } = await post("begin", { nonce: randomUUID() });
  let [step, calls] = [0, []];
  const send = (done) => post("step", { episode, step: step++, calls: calls.splice(0), done });
  await simulate({
    seed,
    reward: (agent, amount, more) => calls.push({ call: "reward", agent, amount, ...more }),
    end: (agent, obs, more) => calls.push({ call: "end", agent, obs, ...more }),
    async act(agent, obs, more) {
      calls.push({ call: "act", agent, obs, ...more });
      return (await send(false)).actions[0];
    },
  });
  await send(true);
}

// Orders arrive at random times. Each pays a fee, less a penalty for the hours that it must wait.
async function workshop(sim) {
  let state = sim.seed;
  const random = () => ((state = (state * 1664525 + 1013904223) % 2 ** 32) + 0.5) / 2 ** 32;
  for (let time = 0, backlog = 0; ; ) {
    const [hours, fee] = [4 * random(), 10 * random()];
    if (time > 40) return sim.end("clerk", [backlog, hours, fee], { truncated: true, time });
    if (await sim.act("clerk", [backlog, hours, fee], { time })) {
      sim.reward("clerk", fee - backlog);
      backlog += hours;
    }
    const gap = -Math.log(random());
    [time, backlog] = [time + gap, Math.max(backlog - gap, 0)];
  }
}

async function playForEver() {
  for (;;) {
    await play(workshop).catch((error) => {
      if (!(error instanceof EpisodeLost)) throw error;
    });
  }
}

await Promise.all(Array.from({ length: Number(copies) }, playForEver));
