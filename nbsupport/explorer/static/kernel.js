// The view's optional connection to the kernel, through channel.js.

const MAX_CACHED_REPLIES = 12;

class Kernel {
  #sendRequest = null;
  #replies = new Map();
  #isWaiting = false;
  #onChange;
  /** The runs that the kernel can open. It is null until the kernel answers, and once it stops. */
  runNames = null;

  constructor(channelId, onChange) {
    this.#onChange = onChange;
    const connect = () => {
      const channels = [...(globalThis.nbsupportChannels ?? [])];
      this.#connect(channels.findLast(({ id }) => id === channelId)?.sendRequest ?? null);
    };
    addEventListener("nbsupport-channels", connect);
    connect();
  }

  get isConnected() {
    return this.runNames !== null;
  }

  async #connect(sendRequest) {
    if (sendRequest === this.#sendRequest) return;
    this.#sendRequest = sendRequest;
    this.#isWaiting = false;
    this.runNames = null;
    if (sendRequest) this.runNames = (await this.#fetchReply({ action: "listRuns" })).result ?? [];
    this.#onChange();
  }

  async #fetchReply(request) {
    const { result, error } = await this.#sendRequest(request);
    return result ? { result: await decodeJson(result) } : { error };
  }

  /**
   * Returns {result} or {error} if `request` was answered, and else {isPending}. One request is
   * sent at a time, and its reply redraws the view, so a dragged slider builds up no queue.
   */
  getReply(request) {
    const key = JSON.stringify(request);
    if (this.#replies.has(key)) return this.#replies.get(key);
    if (!this.isConnected) return { error: "This needs the notebook's running kernel." };
    if (!this.#isWaiting) this.#storeReply(key, request);
    return { isPending: true };
  }

  async #storeReply(key, request) {
    this.#isWaiting = true;
    this.#replies.set(key, await this.#fetchReply(request));
    if (this.#replies.size > MAX_CACHED_REPLIES) this.#replies.delete([...this.#replies.keys()][0]);
    this.#isWaiting = false;
    this.#onChange();
  }

  /** Lets failed requests be sent again. */
  clearErrors() {
    for (const [key, reply] of this.#replies) if (reply.error) this.#replies.delete(key);
  }
}
