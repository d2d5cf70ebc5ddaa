// Each way in which Node programs make a call, some with a connection pool of their own. It prints each URL's outcome.
// node --import ./partseal-tls.mjs http-clients.mjs URL...
import https from "node:https";

import { Agent, request } from "undici";

const clients = {
  fetch: async (url) => (await fetch(url)).status,
  undici: async (url) => (await request(url, { dispatcher: new Agent() })).statusCode,
  https: (url) =>
    new Promise((resolve, reject) => {
      https.get(url, { agent: new https.Agent() }, (reply) => resolve(reply.resume().statusCode)).on("error", reject);
    }),
};
const failure = (error) => (/CERT|VERIFY/.test(error.code ?? error.cause?.code) ? "untrusted" : String(error));

const saw = {};
for (const [name, get] of Object.entries(clients)) {
  const cards = process.argv.slice(2).map((url) => `${url}/.well-known/agent-card.json`);
  saw[name] = await Promise.all(cards.map((url) => get(url).catch(failure)));
}
console.log(JSON.stringify(saw));
