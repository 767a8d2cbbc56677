// Requests to the server that this page came from.
import {setting} from './storage.js';

export class Refusal extends Error {
    /**
     * @param {string} message
     * @param {number} status
     */
    constructor(message, status) {
        super(message);
        this.status = status;
    }
}

/**
 * @param {string} path
 * @param {object} [body]
 * @param {AbortSignal} [signal]
 */
export async function request(path, body, signal) {
    const headers = {Authorization: `Bearer ${setting('key')}`};
    const response =
        await fetch(path, {method: body ? 'POST' : 'GET', headers, body: JSON.stringify(body), signal});
    if (!response.ok) throw new Refusal((await response.json()).error.message, response.status);
    return response;
}

/**
 * @typedef {object} Chunk of a streamed chat completion
 * @property {{delta: {content?: string, reasoning_content?: string}, finish_reason: ?string}[]} choices
 * @property {?{completion_tokens: number}} usage
 */

/**
 * @param {object} body
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Chunk>}
 */
export async function* streamChat(body, signal) {
    const streamed = {...body, stream: true, stream_options: {include_usage: true}};
    const response = await request('v1/chat/completions', streamed, signal);
    const reader =
        /** @type {ReadableStream} */ (response.body).pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = '';
    for (let part = await reader.read(); !part.done; part = await reader.read()) {
        const events = (unfinished + part.value).split('\n\n');
        unfinished = events.pop() ?? '';
        for (const data of events.map(event => event.slice('data: '.length))) {
            if (data === '[DONE]') return;
            const chunk = JSON.parse(data);
            if (chunk.error) throw new Error(chunk.error.message);
            yield chunk;
        }
    }
    throw new Error('the connection was lost');
}
