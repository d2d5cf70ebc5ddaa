// Gives a Node program a client certificate for one gateway. It serves fetch, undici and https, and no other host.
// Load it first: node --import ./partseal-tls.mjs app.mjs
import { readFileSync } from "node:fs";
import tls from "node:tls";

const gateway = "127.0.0.1:8443";
const folder = "home/principals/intake";

const connect = tls.connect;
tls.connect = (options, ...rest) => {
  if (`${options.host}:${options.port}` !== gateway) return connect(options, ...rest);
  const [ca, cert, key] = ["ca", "cert", "key"].map((name) => readFileSync(`${folder}/${name}.pem`));
  return connect({ ...options, ca, cert, key }, ...rest);
};
