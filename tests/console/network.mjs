// A network between the browser and a server, which loses what it is told to.

import { once } from "node:events";
import { createServer, request } from "node:http";

export class Network {
  /** While it is set, no request gets through. */
  isDown = false;
  #mishaps = [];

  static async before(server) {
    const network = new Network();
    network.listener = createServer((...exchange) => network.#pass(server, ...exchange));
    await once(network.listener.listen(0, "127.0.0.1"), "listening");
    network.url = `http://127.0.0.1:${network.listener.address().port}/`;
    return network;
  }

  /**
   * The next request that contains `part` reaches the server. Once that has answered, `mishap` is given the
   * browser's response and the server's reply. By default it closes the connection, and Chromium then
   * sends the request again.
   */
  onReplyTo(part, mishap = (response) => response.destroy()) {
    this.#mishaps.push({ part, mishap });
  }

  async #pass(server, incoming, response) {
    if (this.isDown) return response.destroy();
    const body = Buffer.concat(await incoming.toArray().catch(() => []));
    const index = this.#mishaps.findIndex(({ part }) => body.includes(part));
    const [{ mishap } = {}] = index < 0 ? [] : this.#mishaps.splice(index, 1);
    const { method, headers, url } = incoming;
    const outgoing = request(new URL(url, server.url), { method, headers, agent: false }, async (reply) => {
      if (mishap) return mishap(response, Buffer.concat(await reply.toArray()));
      response.writeHead(reply.statusCode, { ...reply.headers, connection: "keep-alive" });
      reply.on("error", () => response.destroy()).pipe(response);
    });
    outgoing.on("error", () => response.destroy()).end(body);
    response.on("close", () => outgoing.destroy());
  }

  close() {
    this.listener.close();
    this.listener.closeAllConnections();
  }
}
