export const presets = {
  "Support tickets": {
    schema: {
      category: { type: "enum", choices: ["billing", "technical", "shipping"] },
      mood: { type: "enum", choices: ["angry", "neutral", "grateful"] },
      wants_refund: { type: "boolean", description: "Asks for money back." },
    },
    texts: [
      "You charged me twice, again! Refund one payment today.",
      "The app closes whenever I open the settings.",
      "Thank you, the parcel came a day early.",
    ],
  },
  "Product reviews": {
    schema: {
      stars: { type: "integer", minimum: 1, maximum: 5, aggregate: "median" },
      mentions: { type: "enum", choices: ["price", "battery", "screen", "delivery"], multi: true },
    },
    texts: [
      "Lovely screen, but the battery is flat by noon.",
      "Cheap, and worth even less. It broke in a week.",
    ],
  },
  "Routing, with described choices": {
    schema: {
      team: {
        type: "enum",
        choices: {
          sales: "Prices, plans and demos",
          security: "Lost passwords and strange logins",
          press: "Interviews and articles",
        },
        nullable: true,
      },
    },
    texts: ["Somebody signed in to my account from abroad.", "What would 40 seats cost?"],
  },
  "Extraction, with evidence": {
    schema: {
      order: { type: "span", pattern: "[A-Z]{2}-[0-9]+", nullable: true },
      product: { type: "span", nullable: true, description: "The thing that was bought." },
      wants_refund: { type: "boolean", description: "Asks for money back." },
    },
    texts: ["Hello! The kettle in order XY-99 came with a cracked lid. Please refund it."],
    evidence: true,
  },
};
