// The live picture of the engine.
import {request} from './api.js';
import {byId, make} from './dom.js';

/**
 * @typedef {object} Decoding
 * @property {number} tok_s
 * @property {number} share_of_limit
 * @property {number[][]} steps for each recent one, the shares of the first three tiers
 * @property {string[]} experts for each layer, the letter of each expert's tier
 *
 * @typedef {{done: number, total: number, seconds_left?: number}} Prompt
 */

const kTiers = [
    {letter: 'v', name: 'VRAM', colour: '#e8833a'},
    {letter: 'r', name: 'RAM', colour: '#2f8fd6'},
    {letter: 'd', name: 'drive', colour: '#8b97a6'},
    {letter: 'o', name: 'other machines', colour: '#7bb662'},
];
const kShownSteps = 120, kStepWidth = 4, kStepHeight = 100;
const kPollMilliseconds = 400;

/** @param {number} share */
function percent(share) {
    return `${Math.round(100 * share)}%`;
}

/**
 * @param {string} id
 * @param {number} width
 * @param {number} height
 */
function clearCanvas(id, width, height) {
    const canvas = Object.assign(/** @type {HTMLCanvasElement} */ (byId(id)), {width, height});
    return /** @type {CanvasRenderingContext2D} */ (canvas.getContext('2d'));
}

/**
 * @param {string} id
 * @param {number[]} shares of each tier
 */
function showLegend(id, shares) {
    byId(id).replaceChildren(...kTiers.flatMap((tier, i) => {
        const swatch = make('span', '');
        swatch.style.background = tier.colour;
        return shares[i] > 0 ? make('li', '', swatch, `${tier.name} ${percent(shares[i])}`) : [];
    }));
}

/** @param {number[][]} steps */
function drawSteps(steps) {
    const canvas = clearCanvas('steps', kShownSteps * kStepWidth, kStepHeight), means = [0, 0, 0];
    steps.forEach((shares, step) => {
        let top = 0;
        shares.forEach((share, tier) => {
            canvas.fillStyle = kTiers[tier].colour;
            canvas.fillRect(
                (kShownSteps - steps.length + step) * kStepWidth, top, kStepWidth, share * kStepHeight);
            top += share * kStepHeight;
            means[tier] += share / steps.length;
        });
    });
    showLegend('hits', means);
}

/** @param {string[]} layers */
function drawExperts(layers) {
    const width = Math.max(...layers.map(layer => layer.length)), experts = layers.join('').length;
    const canvas = clearCanvas('experts', width, layers.length);
    showLegend('held', kTiers.map(tier => {
        let count = 0;
        canvas.fillStyle = tier.colour;
        layers.forEach((layer, row) => {
            for (const run of layer.matchAll(new RegExp(`${tier.letter}+`, 'g'))) {
                canvas.fillRect(run.index ?? 0, row, run[0].length, 1);
                count += run[0].length;
            }
        });
        return count / experts;
    }));
    byId('shape').textContent =
        `A row for each of ${layers.length} layers, and a cell for each of its ${width} experts.`;
}

/** @param {Decoding} decoding */
function showDecoding({tok_s, share_of_limit, steps, experts}) {
    byId('rate').textContent = tok_s ? tok_s.toFixed(tok_s < 100 ? 1 : 0) : '–';
    byId('limit').textContent = share_of_limit ? percent(share_of_limit) : '–';
    byId('tiers').hidden = experts.length === 0;
    byId('dense').hidden = experts.length > 0;
    if (experts.length === 0) return;
    drawSteps(steps);
    drawExperts(experts);
}

/** @param {?Prompt} prompt */
function progressText(prompt) {
    if (!prompt) return '';
    const seconds = Math.ceil(prompt.seconds_left ?? 0);
    const left = seconds >= 120 ? `, ${Math.round(seconds / 60)} min left` :
        seconds ? `, ${seconds} s left` :
                  '';
    return `Reading the prompt: ${prompt.done} of ${prompt.total} tokens${left}`;
}

/**
 * It goes on for as long as the page is open.
 * @param {() => boolean} isConnected
 */
export async function watchEngine(isConnected) {
    for (;;) {
        await new Promise(resume => setTimeout(resume, kPollMilliseconds));
        if (document.hidden || !isConnected()) continue;
        const state = await request('page/state').then(response => response.json()).catch(() => null);
        byId('status').textContent = state ? progressText(state.prompt) : 'The server does not answer.';
        if (state?.decoding) showDecoding(state.decoding);
    }
}
