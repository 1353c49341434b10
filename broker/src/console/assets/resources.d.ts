// What the management API answers, as far as the console reads it. Only the type checker loads this file.

export type Fields = Record<string, unknown>;

export interface Details {
  rate: number;
  /** Newest first. The samples of a counter are running totals. */
  samples?: { sample: number; timestamp: number }[];
}

export type Statistics = Record<`${string}_details`, Details | undefined>;

export interface Depths {
  messages?: number;
  messages_ready?: number;
  messages_unacknowledged?: number;
  messages_ready_details?: Details;
  messages_unacknowledged_details?: Details;
}

export interface Page<Item> {
  items: Item[];
  page: number;
  page_count: number;
  filtered_count: number;
  total_count: number;
}

export interface Overview {
  alarms?: string[];
  message_stats?: Statistics;
  queue_totals: Depths;
  object_totals: Record<"connections" | "channels" | "exchanges" | "queues" | "consumers", number>;
}

export interface BrokerNode {
  name: string;
  uptime: number;
  mem_used: number;
  mem_limit: number;
  disk_free: number;
}

export interface Named {
  vhost: string;
  name: string;
}

export interface Declared extends Named {
  type: string;
  durable: boolean;
  auto_delete: boolean;
  exclusive?: boolean;
  internal?: boolean;
  arguments: Fields;
  policy?: string | null;
  effective_policy_definition?: Fields;
  message_stats?: Statistics;
}

export interface Queue extends Declared, Depths {
  consumers?: number;
  consumer_details?: Consumer[];
}

export interface Consumer {
  consumer_tag: string;
  ack_required: boolean;
  active: boolean;
  exclusive: boolean;
  prefetch_count: number;
  channel_details: { connection_name?: string; number?: number };
}

export interface Binding {
  vhost: string;
  source: string;
  destination: string;
  destination_type: "queue" | "exchange";
  routing_key: string;
  arguments: Fields;
  properties_key: string;
}

export interface Message {
  exchange: string;
  routing_key: string;
  redelivered: boolean;
  payload: string;
  payload_bytes: number;
  payload_encoding: "string" | "base64";
  properties: Fields & { headers?: Fields };
}

export interface Connection extends Named {
  user: string;
  state: string;
  ssl: boolean;
  channels: number;
  timeout?: number;
  connected_at: number;
  client_properties?: Fields;
}

export interface Channel {
  number: number;
  confirm: boolean;
  transactional: boolean;
  consumer_count: number;
  prefetch_count: number;
  messages_unacknowledged: number;
  messages_unconfirmed: number;
}

export interface User {
  name: string;
  tags: string[];
}

export interface VirtualHost extends Depths {
  name: string;
  description?: string;
  tags?: string[];
}

export interface Limits {
  vhost: string;
  value: Record<string, number | undefined>;
}

export interface Permission {
  vhost: string;
  user: string;
  configure: string;
  write: string;
  read: string;
}

export interface Policy extends Named {
  pattern: string;
  priority: number;
  "apply-to": string;
  definition: Fields;
}
