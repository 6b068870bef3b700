# Find and buy a product in WebShop's catalogue of 1,000, on RAGEN's 256 goals. The first use downloads 5 MB.
task: ragen_webshop
class: !function ragen_tasks.harness.MultiTurnTask
format_version: 1
version: 2
kind: webshop

instances: ragen
instructions: >
  You are shopping in an online store. Buy the product that fits the instruction best, within its price.
  A search lists the products that match the words in its brackets. A click follows the label in its brackets, and
  each page lists the clicks that it allows.
  Click a product's code to open it. There, click one value for each option that the instruction names, such as a
  size, and then click[Buy Now]. Buying ends the game, and you score nothing unless you buy.
  If a turn allows several actions, put || between them; each runs on the page that the one before it led to.
example: search[blue cotton shirt]

max_turns: 5
max_actions_per_turn: 10
max_tokens: 400
max_context_tokens: 15000

rollouts: 16
temperature: 0.5
