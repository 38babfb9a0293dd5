// Plays one stretch of a preview at a time. It decodes the clip, because an <audio> element seeks in an MP3 of
// variable bit rate by estimate, and lands seconds off in a long one.

const PREVIEW_RATE = 16000;

class Playback {
  #context;
  /** Of the last clip only: 40 minutes take 150 MB. */
  #decoded;
  #current;

  /** `button` is marked for as long as the stretch plays. Times are in seconds. */
  async toggle(button, preview, start, end) {
    const wasPlaying = this.#current?.button === button;
    this.stop();
    if (wasPlaying) return;
    const current = (this.#current = { button });
    const finish = () => this.#current === current && this.stop();
    button.classList.add("playing");
    try {
      this.#context ??= new AudioContext({ sampleRate: PREVIEW_RATE });
      const [buffer] = await Promise.all([this.#samples(preview), this.#context.resume()]);
      const duration = Math.min(end, buffer.duration) - start;
      if (this.#current !== current || duration <= 0) return finish();
      const source = new AudioBufferSourceNode(this.#context, { buffer });
      source.addEventListener("ended", finish);
      source.connect(this.#context.destination);
      source.start(0, start, duration);
      current.source = source;
    } catch (error) {
      finish();
      throw error;
    }
  }

  stop() {
    this.#current?.source?.stop();
    this.#current?.button.classList.remove("playing");
    this.#current = undefined;
  }

  #samples(preview) {
    if (this.#decoded?.preview !== preview) {
      const { buffer } = fromBase64(preview.audio.slice(preview.audio.indexOf(",") + 1));
      this.#decoded = { preview, samples: this.#context.decodeAudioData(buffer) };
    }
    return this.#decoded.samples;
  }
}

const playback = new Playback();

function fromBase64(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = binary.charCodeAt(index);
  return bytes;
}
