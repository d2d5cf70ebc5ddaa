// An OpenID Connect provider on loopback. Its own sample pages load a font from elsewhere, so these are plainer.
import { readFileSync } from "node:fs";
import { createServer } from "node:https";
import { text } from "node:stream/consumers";
import Provider from "oidc-provider";

const { port, cert, key, jwks, clients, people } = JSON.parse(readFileSync(process.argv[2]));
const provider = new Provider(`https://localhost:${port}`, {
  clients,
  jwks,
  cookies: { keys: ["only for tests"] },
  claims: { openid: ["sub"], email: ["email", "email_verified"], groups: ["groups"] },
  features: { devInteractions: { enabled: false } },
  pkce: { required: () => true },
  findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, ...people[sub] }) }),
  renderError: (context, out) => (context.body = out),
});
const protocol = provider.callback();

async function signIn(request, response) {
  const { params } = await provider.interactionDetails(request, response);
  if (request.method === "GET") {
    response.setHeader("content-type", "text/html");
    return response.end('<form method="post"><label>Account <input name="account"></label></form>');
  }
  const accountId = new URLSearchParams(await text(request)).get("account");
  if (!people[accountId]) return provider.interactionFinished(request, response, { error: "access_denied" });
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  return provider.interactionFinished(request, response, { login: { accountId }, consent: { grantId: await grant.save() } });
}

createServer({ cert: readFileSync(cert), key: readFileSync(key) }, (request, response) =>
  (request.url.startsWith("/interaction/") ? signIn : protocol)(request, response),
).listen(port, "127.0.0.1");
