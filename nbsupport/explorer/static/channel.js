// The browser's side of channel.py. It publishes a function that sends a request to the kernel,
// under the channel's id, for as long as that kernel lives.

function initialize({ model }) {
  const channels = (globalThis.nbsupportChannels ??= new Set());
  const pendingReplies = new Map();
  const notifyViews = () => dispatchEvent(new Event("nbsupport-channels"));

  function sendRequest(request) {
    const id = Math.random();
    model.send({ id, request });
    return new Promise((resolve) => pendingReplies.set(id, resolve));
  }

  const channel = { id: model.get("channel_id"), sendRequest };
  function closeChannel() {
    if (channels.delete(channel)) notifyViews();
  }

  model.on("msg:custom", (reply) => {
    pendingReplies.get(reply.id)?.(reply);
    pendingReplies.delete(reply.id);
  });
  const kernel = model.widget_manager.kernel;
  kernel?.disposed.connect(closeChannel);
  kernel?.statusChanged.connect((_, status) => {
    if (["restarting", "autorestarting", "dead"].includes(status)) closeChannel();
  });
  channels.add(channel);
  notifyViews();
  return closeChannel;
}

export default { initialize };
