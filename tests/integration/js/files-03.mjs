// The stock JavaScript client in 0.3 REST. It sends text files, and prints those in the answer and in the stream.
// node --import ./partseal-tls.mjs files-03.mjs URL TEXT...
import { randomUUID } from "node:crypto";

import { SendMessageRequest } from "@a2a-js/sdk";
import { LegacyRestTransport } from "@a2a-js/sdk/compat/v0_3/client";

const [endpoint, ...texts] = process.argv.slice(2);
const client = new LegacyRestTransport({ endpoint });
const parts = texts.map((text) => ({ raw: Buffer.from(text).toString("base64"), mediaType: "text/plain" }));
const request = () => SendMessageRequest.fromJSON({ message: { messageId: randomUUID(), role: "ROLE_USER", parts } });
const files = (artifact) => artifact.parts.filter((p) => p.content.$case === "raw").map((p) => `${p.content.value}`);

const saw = { sent: files((await client.sendMessage(request())).artifacts[0]) };
for await (const { payload } of client.sendMessageStream(request())) {
  if (payload.$case === "artifactUpdate") saw.streamed = files(payload.value.artifact);
}
console.log(JSON.stringify(saw));
