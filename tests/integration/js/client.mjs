// The stock JavaScript client, unchanged. It prints what it saw, as JSON.
// node --import ./partseal-tls.mjs client.mjs URL BINDING WEBHOOK
import { randomUUID } from "node:crypto";

import { SendMessageRequest, StreamResponse, Task } from "@a2a-js/sdk";
import { ClientFactory, ClientFactoryOptions } from "@a2a-js/sdk/client";

const [url, binding, webhook] = process.argv.slice(2);
const options = ClientFactoryOptions.createFrom(ClientFactoryOptions.default, { preferredTransports: [binding] });
const client = await new ClientFactory(options).createFromUrl(url);
const request = (parts, configuration) =>
  SendMessageRequest.fromJSON({ message: { messageId: randomUUID(), role: "ROLE_USER", parts }, configuration });

const sent = await client.sendMessage(request([{ text: "hello" }, { raw: "iVBORw0KGgr7/w==", mediaType: "image/png" }]));
const events = [];
for await (const event of client.sendMessageStream(request([{ text: "hello" }]))) {
  events.push(StreamResponse.toJSON(event));
}
const fetched = await client.getTask({ id: sent.id });
const asking = await client.sendMessage(request([{ text: "ask" }]));
const cancelled = await client.cancelTask({ id: asking.id });
await client.sendMessage(request([{ text: "hello" }], { taskPushNotificationConfig: { url: webhook, token: "mine" } }));

const tasks = Object.entries({ sent, fetched, cancelled }).map(([name, task]) => [name, Task.toJSON(task)]);
console.log(JSON.stringify({ binding: client.transport.protocolName, events, ...Object.fromEntries(tasks) }));
